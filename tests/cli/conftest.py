import json
import sys
from typing import NamedTuple

import numpy as np
import onnx
import pytest

from sonnx_q.cli.app import main
from tests.tools_support import normal, parsed


class Ended(NamedTuple):
    status: int
    out: str
    err: str


class Shell:
    """Runs `sonnx-q` in this process. A command is split at its spaces."""

    def __init__(self, monkeypatch, capsys):
        self._monkeypatch, self._capsys = monkeypatch, capsys

    def __call__(self, command):
        self._monkeypatch.setattr(sys, "argv", ["sonnx-q", *command.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return Ended(ended.value.code or 0, *self._capsys.readouterr())

    def text(self, command):
        status, out, err = self(command)
        assert status == 0, err
        return out

    def json(self, command):
        return json.loads(self.text(f"{command} --json"), parse_constant=pytest.fail)

    def error(self, command):
        status, out, err = self(command)
        assert (status, out, err.count("\n")) == (1, "", 1), err
        assert err.startswith("error: ")
        assert "a fault in sonnx_q" not in err
        return err


@pytest.fixture
def shell(monkeypatch, capsys, tmp_path):
    """In a folder with sub.onnx (a - b), and model.onnx (two layers) with its feed.npz."""
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed("g (float[n] a, float[n] b) => (float[n] y) { y = Sub(a, b) }"), "sub.onnx")
    layers = """g (float[batch, 64] x) => (float[batch, 8] y) {
        first = MatMul(x, w)  hidden = Relu(first)  y = MatMul(hidden, v) }"""
    onnx.save(parsed(layers, w=normal(64, 64), v=normal(64, 8, seed=1)), "model.onnx")
    np.savez("feed.npz", x=normal(32, 64, seed=2))
    return Shell(monkeypatch, capsys)
