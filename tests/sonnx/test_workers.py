"""A rep in other processes."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import sonnx_q
from tests.networks import mlp, normal
from tests.support import run_onnxruntime

ROWS = normal(0, 70, 64)


@pytest.fixture
def path(tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx", save_as_external_data=True)
    return tmp_path / "m.onnx"


def assert_right(result):
    np.testing.assert_allclose(result, run_onnxruntime(mlp(), {"x": ROWS})[0], 1e-4, 1e-5)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_worker_runs_a_rep_of_a_file_or_of_a_proto(path, method, monkeypatch):
    monkeypatch.chdir(path.parent)
    reps = [sonnx_q.prepare(model, threads=2) for model in (path.name, mlp())]
    reps[0].run([np.tile(ROWS, (50, 1))])  # starts the threads that a fork leaves behind
    monkeypatch.chdir(path.parent.parent)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        for rep in reps:
            assert_right(pool.submit(rep.run, [ROWS]).result()["y"])


def test_the_dask_example(path):
    rows, results = path.with_name("rows.npy"), path.with_name("results.npy")
    np.save(rows, ROWS)
    command = [sys.executable, "-m", "examples.dask_inference", path, rows, results, "--batch", "16"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    assert_right(np.load(results))
