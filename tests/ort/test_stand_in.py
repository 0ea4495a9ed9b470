"""Programs that import `onnxruntime`, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from tests.tools_support import normal, parsed

ROOT = Path(__file__).parents[2]
# As if the real package were not installed.
ABSENT = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "onnxruntime" else find(name, *rest)
"""
INSTALL = "import sonnx_q.ort; sonnx_q.ort.install(); sonnx_q.ort.install()\n"
PROGRAM = """
import importlib.metadata, importlib.util, multiprocessing, sys
import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

def engine():
    import onnxruntime
    return onnxruntime.InferenceSession.__module__

if __name__ == "__main__":
    assert importlib.util.find_spec("onnxruntime") and InferenceSession is onnxruntime.InferenceSession
    assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
    try:
        onnxruntime.InferenceSession("nowhere.onnx")
    except onnxruntime.capi.onnxruntime_pybind11_state.NoSuchFile:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(engine(), pool.apply(engine), *sys.argv[1:])
    sys.exit(7)
"""


def python(folder, *arguments):
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("before", ["", ABSENT, "import onnxruntime\n"])
def test_install(tmp_path, before):
    (tmp_path / "p.py").write_text(before + INSTALL + PROGRAM)
    done = python(tmp_path, "p.py")
    assert (done.returncode, done.stdout.split()) == (7, 2 * ["sonnx_q.ort.session"]), done.stderr


@pytest.mark.parametrize("script", [["p.py"], ["-m", "p"]])
def test_exec_leaves_the_program_its_arguments_and_its_status(tmp_path, script):
    (tmp_path / "p.py").write_text(PROGRAM)
    done = python(tmp_path, "-m", "sonnx_q", "exec", "--precision", "fast", *script, "--help", "--precision")
    expected = [*2 * ["sonnx_q.ort.session"], "--help", "--precision"]
    assert (done.returncode, done.stdout.split()) == (7, expected), done.stderr


def test_exec_of_nothing(tmp_path):
    done = python(tmp_path, "-m", "sonnx_q", "exec", "absent.py")
    assert (done.returncode, done.stderr) == (1, "error: there is no script or command 'absent.py'\n")


def test_the_real_packages_tools_stay_usable(tmp_path):
    model = parsed("g (float[n, 64] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=normal(64, 8))
    del model.opset_import[1:]
    onnx.save(model, tmp_path / "m.onnx")
    program = """
from onnxruntime import InferenceSession
from onnxruntime.quantization import quantize_dynamic
quantize_dynamic("m.onnx", "q.onnx")
session = InferenceSession("q.onnx")
[y] = session.run(None, {"x": [[0] * 64]})
print(type(session).__module__, session.get_outputs()[0].type, y.shape)
"""
    done = python(tmp_path, "-c", INSTALL + program)
    assert done.stdout == "sonnx_q.ort.session tensor(float) (1, 8)\n", done.stderr
