import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sonnx_q

ROOT = Path(__file__).parents[1]
# Each module is imported first in a fork, which shares only the slow imports of other packages.
# One that can load a model must also have registered the operators.
FIRST_IMPORTS = """
import importlib, os, sys
import numpy, onnx_ir
for name in sys.argv[1:]:
    if not os.fork():
        importlib.import_module(name)
        os._exit("sonnx_q.graph.source" in sys.modules and "sonnx_q.ops" not in sys.modules)
    if os.wait()[1]:
        print(name)
"""


def test_every_public_name_resolves():
    assert {*sonnx_q.__all__} <= {*dir(sonnx_q)}
    for name in sonnx_q.__all__:
        assert getattr(sonnx_q, name).__name__.rpartition(".")[2] == name
    with pytest.raises(AttributeError, match="no attribute 'prepar'"):
        sonnx_q.prepar  # noqa: B018


def test_each_public_module_imports_first_and_finds_the_operators():
    modules = [name for name in sonnx_q.__all__ if isinstance(getattr(sonnx_q, name), type(sys))]
    names = [
        f"sonnx_q.{name}" for name in (*modules, "quantization.qdq_utils", "autocast.precisionconverter")
    ]
    command = [sys.executable, "-c", FIRST_IMPORTS, *names]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.split() == [], done.stderr


def test_an_unpickled_tensor_computes_in_a_fresh_process():
    sent = pickle.dumps(sonnx_q.tensor.Tensor(data=np.float32([2])))
    script = "import pickle, sys; print((pickle.load(sys.stdin.buffer) + 1).data)"
    done = subprocess.run([sys.executable, "-c", script], input=sent, cwd=ROOT, capture_output=True)
    assert done.stdout.split() == [b"[3.]"], done.stderr
