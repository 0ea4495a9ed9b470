"""SINGA's tensors, operators and handles, stored as plain objects with the same classes' names and fields."""

import lzma
import pickle
from functools import cache
from pathlib import Path
from types import SimpleNamespace

FILE = Path(__file__).with_name("singa_graphs.pickle.xz")
"""Recorded from SINGA 5.1, on a CPU with oneDNN."""
_loaded = []


@cache
def _class(module, name):
    methods = {"GetFloatValue": None} if (module, name) == ("singa.singa_wrap", "Tensor") else {}
    return type(name, (), {"__module__": module, **methods})


def _blank(module, name):
    _loaded.append(x := _class(module, name)())
    return x


def _tensor(data, device=None):
    x = _class("singa.tensor", "Tensor")()
    x.data, x.device = data, device
    return x


TENSOR_MODULE = SimpleNamespace(
    Tensor=_class("singa.tensor", "Tensor"),
    to_numpy=lambda x: x.data.values,
    from_raw_tensor=_tensor,
    from_numpy=lambda values, device=None: _tensor(SimpleNamespace(values=values), device),
)
"""What the bridge uses of `singa.tensor`."""


def save(graphs, tensor_module):
    def fields(x):
        if type(x).__module__ != "singa.singa_wrap":
            return vars(x)
        if type(x).__name__ == "Tensor":
            return {"values": tensor_module.to_numpy(tensor_module.from_raw_tensor(x))}
        found = {name: getattr(x, name) for name in dir(x) if not name.startswith(("_", "this"))}
        return {name: value for name, value in found.items() if isinstance(value, int | float)}

    class Recorder(pickle.Pickler):
        def reducer_override(self, x):
            if not any(base.__module__.startswith("singa.") for base in type(x).__mro__):
                return NotImplemented
            return _blank, (type(x).__module__, type(x).__name__), fields(x) | {"recorded_id": id(x)}

    with lzma.open(FILE, "wb") as file:
        Recorder(file).dump(graphs)


def load():
    """An operator knows its tensors by `id()`, so those ids become the new objects'."""
    graphs = pickle.loads(lzma.decompress(FILE.read_bytes()))
    ids = {x.recorded_id: id(x) for x in _loaded}
    for op in (x for x in _loaded if hasattr(x, "y_id2idx")):
        op.y_id2idx = {ids.get(old, -old): position for old, position in op.y_id2idx.items()}
        op.src = [(source, ids.get(old, -old), *rest) for source, old, *rest in op.src]
    _loaded.clear()
    return graphs
