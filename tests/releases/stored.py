"""What a release offers and stores. With that release first on the path, this writes it to a new folder.

usage: python -P tests/releases/stored.py tests/releases/VERSION
"""

import inspect
import json
import lzma
import pickle
import sys
from pathlib import Path

import numpy as np
import onnx
import typer

import sonnx_q
from sonnx_q import autograd, layer, model, opt, sonnx
from sonnx_q.cli.app import app
from sonnx_q.quantization import qdq_utils
from sonnx_q.tensor import Tensor

SCHEMES = ("float", "int8", "int4", "nvfp4")
IMAGES = np.cos(np.arange(3 * 2 * 4 * 4, dtype=np.float32) ** 1.5).reshape(3, 2, 4, 4)
SCALES = {"image_scale": 0.0625, "a/b:0_scale": 3.5}


class Classifier(model.Model):
    def __init__(self, scheme):
        super().__init__()
        self.conv, self.norm, self.scores = layer.Conv2d(8, 3), layer.BatchNorm2d(), layer.Linear(3)
        self.compile([Tensor(data=IMAGES)])
        if scheme != "float":
            self.fake_quantize(scheme, activations="int8" if scheme == "int8" else None)

    def forward(self, x):
        return [self.scores(autograd.flatten(autograd.tanh(self.norm(self.conv(x)))))]


def trained(net):
    net.train()
    optimizer = opt.Adam(0.02)
    for _ in range(4):
        optimizer(autograd.softmax_cross_entropy(net.forward(Tensor(data=IMAGES))[0], np.arange(3)))
    return net


def scores(net):
    net.eval()
    return net.forward(Tensor(data=IMAGES))[0].data


def public_objects(thing=sonnx_q, path="sonnx_q"):
    yield path, thing
    if inspect.ismodule(thing):
        for name in getattr(thing, "__all__", ()):
            yield from public_objects(getattr(thing, name), f"{path}.{name}")
    elif inspect.isclass(thing) and thing.__module__.startswith("sonnx_q"):
        yield from ((f"{path}.{name}", x) for name, x in inspect.getmembers(thing) if name[0] != "_")


def signature_of(thing):
    is_python = inspect.isfunction(thing.__init__ if inspect.isclass(thing) else thing)
    return inspect.signature(thing) if is_python or inspect.ismethod(thing) else None


def signatures():
    rep = sonnx_q.prepare(sonnx_q.to_onnx([x := Tensor(data=IMAGES)], [autograd.relu(x)]))
    return {path: signature_of(x) for path, x in (*public_objects(), *public_objects(type(rep), "Rep"))}


def calls_of(signature):
    """The names that a program may give by position, may give by keyword, and must give."""
    named = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {
        "positional": [p.name for p in named if p.kind != p.KEYWORD_ONLY],
        "keyword": [p.name for p in named if p.kind != p.POSITIONAL_ONLY],
        "required": [p.name for p in named if p.default is p.empty],
    }


def flags():
    commands = typer.main.get_command(app).commands
    return {
        name: sorted(flag for p in command.params for flag in (*p.opts, *p.secondary_opts) if flag[0] == "-")
        for name, command in commands.items()
    }


def store(folder):
    folder.mkdir()
    calls = {path: signature and calls_of(signature) for path, signature in signatures().items()}
    surface = json.dumps({"calls": calls, "flags": flags()})
    (folder / "surface.json.xz").write_bytes(lzma.compress(surface.encode()))
    qdq_utils.write_calibration_cache(folder / "calibration.cache", SCALES)
    expected = {}
    for scheme in SCHEMES:
        net = trained(Classifier(scheme))
        expected[scheme] = scores(net)
        net.save_states(folder / f"{scheme}.zip", {"epoch": 7})
        file = sonnx_q.to_onnx([x := Tensor(data=IMAGES)], net.forward(x))
        onnx.save(file, folder / f"{scheme}.onnx")
        tuned = trained(sonnx.SONNXModel(file))
        expected[f"{scheme} tuned"] = scores(tuned)
        tuned.save_states(folder / f"{scheme}.tuned.zip")
        pickles = pickle.dumps({"rep": sonnx_q.prepare(file), "tuned": tuned})
        (folder / f"{scheme}.pickle.xz").write_bytes(lzma.compress(pickles))
    np.savez(folder / "expected.npz", **expected)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
