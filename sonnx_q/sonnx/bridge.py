"""Apache SINGA's own tensors and recorded graphs. SINGA is never imported: its objects bring it along."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sonnx_q import autograd
from sonnx_q.autograd.classes import CLASSES
from sonnx_q.eager.tape import tracing
from sonnx_q.eager.tensor import SINGA_TYPES, Tensor, constant
from sonnx_q.errors import UnsupportedError
from sonnx_q.formats.dtypes import FLOAT32, Array, is_integer
from sonnx_q.singa_wrap import BatchNormHandle, ConvHandle, PoolingHandle

_INT32 = SINGA_TYPES[2]


def is_singa_tensor(x: Any) -> bool:
    kind = getattr(sys.modules.get("singa.tensor"), "Tensor", Tensor)  # ours, too, if it is an alias
    return kind is not Tensor and isinstance(x, kind)


def first_singa_tensor(values: Iterable[Any]) -> Any:
    return next(filter(is_singa_tensor, values), None) if "singa.tensor" in sys.modules else None


def unwrapped(x: Any) -> Any:
    return array_of(x) if is_singa_tensor(x) else x


def array_of(x: Any) -> Array:
    """The values of a SINGA Tensor, or of the C++ tensor inside one, on whichever device."""
    module = sys.modules["singa.tensor"]
    return np.array(module.to_numpy(x if is_singa_tensor(x) else module.from_raw_tensor(x)))


def singa_tensor(array: Array, like: Any) -> Any:
    """On the device of `like`. SINGA has no 64-bit or boolean type, and no tensor without axes."""
    dtype = array.dtype if array.dtype in SINGA_TYPES else _INT32 if is_integer(array.dtype) else FLOAT32
    values = Tensor(array.shape or (1,), dtype=dtype).copy_from(array).data
    return sys.modules["singa.tensor"].from_numpy(values, like.device)


def replay_singa_graph(inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Tensor]:
    """Our Tensors for the inputs and then the outputs, with SINGA's pass between them on our tape.

    SINGA keeps no intermediate shapes or types, so the pass is computed again, as in evaluation.
    """
    ops: dict[tuple[int, int], Any] = {}
    known = {_key(x.creator, id(x)): _leaf(x) for x in inputs}
    held = {id(x.data): known[_key(x.creator, id(x))] for x in inputs}  # a loss keeps only its target's data
    waiting = [(y.creator, id(y)) for y in outputs]
    with tracing():
        while waiting:
            op, tensor_id = waiting[-1]
            key = _key(op, tensor_id)
            if key in known:
                waiting.pop()
            elif type(op).__name__ == "Dummy":
                known[key] = _leaf(op.tensor)
            elif missing := [source[:2] for source in op.src if _key(*source[:2]) not in known]:
                if ops.setdefault(key, waiting[-1]) is not waiting[-1]:
                    raise UnsupportedError(f"SINGA's {op.name} was called twice, which overwrote its record")
                waiting += missing
            else:
                results = _applied(op, [known[_key(*source[:2])] for source in op.src], held)
                known.update({(id(op), position): y for position, y in enumerate(results)})
    return [known[_key(x.creator, id(x))] for x in (*inputs, *outputs)]


def _key(op: Any, tensor_id: int) -> tuple[int, int]:
    """SINGA reuses the ids of freed tensors, so a value is known by its operator and position."""
    if op is None:
        raise UnsupportedError("this SINGA tensor has no record; run forward() outside graph mode")
    if tensor_id not in op.y_id2idx:
        raise UnsupportedError(f"SINGA's {op.name} was called twice, which overwrote its record")
    return id(op), op.y_id2idx[tensor_id]


def _leaf(x: Any) -> Tensor:
    is_named = isinstance(x.name, str) and "#" not in x.name
    return Tensor(data=array_of(x), stores_grad=x.stores_grad, name=x.name if is_named else None)


def _setting(value: Any, held: Mapping[int, Tensor]) -> Any:
    if id(value) in held:
        return held[id(value)]
    is_tensor = is_singa_tensor(value) or hasattr(value, "GetFloatValue")
    return constant(array_of(value)) if is_tensor else value


def _applied(op: Any, xs: list[Tensor], held: Mapping[int, Tensor]) -> Sequence[Tensor]:
    kind = type(op).__name__
    if kind in ("_Conv2d", "_Pooling2d"):
        return [_windowed(op, *xs)]
    if kind == "_BatchNorm2d":
        mean, variance = _setting(op.running_mean, held), _setting(op.running_var, held)
        if (scale := xs[1].name or "").endswith("scale"):
            mean.name, variance.name = (scale.removesuffix("scale") + f"running_{x}" for x in ("mean", "var"))
        return [autograd.batchnorm_2d(BatchNormHandle(op.handle.factor), xs[0], xs[1], xs[2], mean, variance)]
    if kind not in CLASSES or not type(op).__module__.startswith("singa."):
        raise UnsupportedError(f"SINGA's operator {kind} has no form in ONNX")
    settings = {name: _setting(vars(op)[name], held) for name in CLASSES[kind].settings if name in vars(op)}
    if kind == "Slice" and settings.get("steps") is not None:
        settings["steps"] = settings["steps"][: len(settings["starts"])]  # its default has one for every axis
    if kind == "Dropout":
        settings.pop("seed", None)
    return CLASSES[kind](**settings)(*xs)


def _windowed(op: Any, x: Tensor, *weights: Tensor) -> Tensor:
    h = op.handle
    window = (h.kernel_h, h.kernel_w), (h.stride_h, h.stride_w), (h.pad_h, h.pad_w)
    if weights:
        handle = ConvHandle(x, *window, h.channels, h.num_filters, h.bias_term, h.group)
        return autograd.conv2d(handle, x, weights[0], weights[1] if weights[1:] else None, op.odd_padding)
    if any(op.odd_padding):
        top, bottom, left, right = op.odd_padding
        x = autograd.pad(x, "edge", [0, 0, top, left, 0, 0, bottom, right])
    return autograd.pooling_2d(PoolingHandle(x, *window, h.is_max_pooling), x)
