"""What may happen around a run: files change, disks fill, and processes end."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import sonnx_q
from sonnx_q.autocast import convert_to_mixed_precision
from sonnx_q.graph.source import Source
from sonnx_q.graph.spool import Spool
from sonnx_q.runtime.feed_files import FeedFiles
from tests.tools_support import normal, parsed

ROOT = Path(__file__).parents[1]
TEXT = "g (float[n, 256] x) => (float[n, 256] y) { t = Transpose(w)  y = MatMul(x, t) }"
START = f"""
import os, resource, signal, threading, time
import sonnx_q
from tests.tools_support import normal, parsed
model = parsed({TEXT!r}, w=normal(256, 256))
"""


def cut_short(path):
    path.write_bytes(b"")


def overwritten(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(64))
    os.utime(path, ns=(1, 1))  # a coarse clock may not have moved since it was written


@pytest.mark.parametrize("change", [cut_short, overwritten])
@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize(
    "work",
    [
        lambda path, feeds: sonnx_q.quantize(path, "int4", feeds),
        lambda path, feeds: sonnx_q.compare(path, parsed(TEXT, w=normal(256, 256)), feeds),
        lambda path, feeds: convert_to_mixed_precision(str(path), calibration_data=feeds),
    ],
)
def test_a_model_that_changes_underneath_is_an_error(tmp_path, work, is_external, change):
    path = tmp_path / "m.onnx"
    onnx.save(parsed(TEXT, w=normal(256, 256)), path, save_as_external_data=is_external, location="data")

    def feeds():
        yield {"x": normal(4, 256)}
        change(tmp_path / "data" if is_external else path)
        yield {"x": normal(4, 256, seed=1)}

    with pytest.raises(sonnx_q.InvalidModelError, match="has changed since it was loaded"):
        work(path, feeds())


@pytest.mark.parametrize("change", [cut_short, overwritten])
def test_so_is_a_stack_of_samples(tmp_path, change):
    np.save(path := tmp_path / "x.npy", stack := normal(40, 256))
    feeds = FeedFiles([path], Source(parsed(TEXT, w=normal(256, 256))).model(), 8).inputs()
    first = next(feeds)
    change(path)
    np.testing.assert_array_equal(first["x"], stack[:8])
    with pytest.raises(sonnx_q.SonnxError, match=r"x\.npy has changed"):
        next(feeds)


def python(program, **variables):
    command, variables = [sys.executable, "-c", START + program], os.environ | variables
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=120)


def test_a_killed_run_leaves_no_calibration_data(tmp_path):
    program = """
def feeds():
    yield from ({"x": normal(4, 256)} for _ in range(20))
    os.kill(os.getpid(), signal.SIGKILL)
sonnx_q.quantize(model, "int8", feeds())"""
    assert python(program, TMPDIR=str(tmp_path)).returncode == -signal.SIGKILL
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("feeds", ['[{"x": normal(4096, 256)}]', "None"])
def test_a_full_disk_names_its_folder(feeds):
    program = f"""
quantize = sonnx_q.quantize
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
quantize(model, "int8", {feeds}, activations=False)"""
    assert (
        f"InputError: cannot write to the temporary folder {tempfile.gettempdir()}" in python(program).stderr
    )


@pytest.mark.parametrize("node", ["MatMul(x, x)", "Asinh(x)"])
def test_a_program_may_end_while_a_daemon_thread_runs_a_model(node):
    program = f"""
rep = sonnx_q.prepare(parsed("g (float[256, 256] x) => (float[256, 256] y) {{ y = {node} }}"))
def serve(x=normal(256, 256)):
    while True:
        rep.run([x])
for _ in range(3):
    threading.Thread(target=serve, daemon=True).start()
time.sleep(0.2)"""
    assert python(program).returncode == 0


def test_a_spool_uses_its_room_again():
    with Spool() as spool:
        for i in range(20):
            spool[i] = [normal(100, 100, seed=i).T, {"text": "a" * i}, np.zeros(0)]
            if i >= 2:
                del spool[i - 2]
        np.testing.assert_equal(spool[18], [normal(100, 100, seed=18).T, {"text": "a" * 18}, np.zeros(0)])
        assert os.fstat(spool._file.fileno()).st_size < 5 * 40_000
