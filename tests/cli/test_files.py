import os
import resource
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

from sonnx_q.graph import model_files
from tests.tools_support import weights

WRITE = "quantize model.onnx --scheme int4 -o out.onnx"
REWRITE = "autocast model.onnx -o out.onnx"


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.fixture(params=["inline", "external"])
def earlier(request, shell, monkeypatch):
    """The folder's files, with an earlier output among them."""
    if request.param == "external":
        monkeypatch.setattr(model_files, "_MOST_INLINE_BYTES", 0)
    shell.text(WRITE)
    return contents()


def test_a_full_disk_leaves_everything_whole(shell, earlier):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        message = shell.error(REWRITE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write out.onnx" in message
    assert contents() == earlier


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_at_the_last_moment_leaves_everything_whole(shell, earlier, monkeypatch, stop):
    replace = Path.replace

    def stopped(draft, path):
        if path.suffix == ".onnx":
            signal.raise_signal(stop)
        return replace(draft, path)

    monkeypatch.setattr(Path, "replace", stopped)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        assert shell(REWRITE).status == 128 + stop
    finally:
        signal.signal(signal.SIGINT, handler)
    assert contents() == earlier


def test_external_data_holds_the_same_weights(shell, monkeypatch):
    shell.text(REWRITE)
    inline = weights(onnx.load("out.onnx"))
    monkeypatch.setattr(model_files, "_MOST_INLINE_BYTES", 0)
    model, data = shell.json(REWRITE)["files"]
    assert os.path.getsize(model) < 1024 < os.path.getsize(data)
    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_equal(weights(onnx.load(model)), inline)
    shell.text("run out.onnx feed.npz")


def test_a_replaced_file_keeps_its_permissions(shell):
    Path("out.onnx").touch(0o600)
    shell.text(WRITE)
    assert Path("out.onnx").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("autocast model.onnx -o ./model.onnx", "one of the inputs"),
        ("run model.onnx feed.npz -o feed.npz", "one of the inputs"),
        ("autocast model.onnx -o nowhere/out.onnx", "no folder nowhere"),
        ("compare model.onnx model.onnx feed.npz --html feed.npz", "ends in .html"),
        ("run model.onnx feed.npz feed.npz feed.npz sub.onnx -o out.npz", "is not data"),
    ],
)
def test_a_refused_command_changes_nothing(shell, command, cause):
    before = contents()
    assert cause in shell.error(command)
    assert contents() == before
