"""Apply operators by name to what Python programs hold: Tensors, arrays, numbers, lists and slices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sonnx_q.core.apply import apply
from sonnx_q.core.registry import find
from sonnx_q.core.tensor import Tensor, array_from, constant
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32, DType, is_float, is_integer

INT64 = np.dtype(np.int64)
_LAST = np.iinfo(np.int64).max
_COMPARISONS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"}


def as_tensor(x: Any, dtype: DType | None = None) -> Tensor:
    """`x` as a Tensor, and of `dtype` if that is given. Anything but a Tensor is copied into a constant."""
    if isinstance(x, Tensor):
        return x if dtype is None or x.data.dtype == dtype else x.as_type(dtype)
    array = array_from(x)
    try:
        return constant(np.array(array if dtype is None else x, dtype))
    except OverflowError as error:
        raise InputError(str(error)) from error


def call(name: str, *inputs: Any, **attributes: Any) -> Tensor:
    """One operator with one output. None leaves an input or an attribute out."""
    return call_many(1, name, *inputs, **attributes)[0]


def call_many(count: int, name: str, *inputs: Any, domain: str = "", **attributes: Any) -> list[Tensor]:
    operands = [None if x is None else as_tensor(x) for x in inputs]
    while operands and operands[-1] is None:
        operands.pop()
    return apply(find(name, domain), operands, {k: v for k, v in attributes.items() if v is not None}, count)


def alike(*operands: Any, fractional: bool = False) -> list[Any]:
    """The operands in one type, which ONNX demands. Tensors choose it; other values only make it a float."""
    given = [x for x in operands if x is not None]
    held = {x.data.dtype for x in given if isinstance(x, Tensor)} or {array_from(x).dtype for x in given}
    floats = {dtype for dtype in held if is_float(dtype)}
    if floats:
        dtype = floats.pop() if len(floats) == 1 else max(FLOAT32, *floats, key=lambda d: d.itemsize)
    elif fractional or any(is_float(array_from(x).dtype) for x in given) or held == {np.dtype(bool)}:
        dtype = FLOAT32
    else:
        dtype = np.result_type(*held)
    return [None if x is None else as_tensor(x, dtype) for x in operands]


def python_operator(name: str, a: Any, b: Any) -> Tensor:
    """What `a + b` and the like mean. As in SINGA, a comparison gives 0.0 or 1.0."""
    a, b = alike(a, b, fractional=name == "Div")
    if name == "NotEqual":
        return call("Not", call("Equal", a, b)).as_type(FLOAT32)
    if name == "FloorDiv":
        return call("Floor", a / b) if is_float(a.data.dtype) else call("Div", a - call("Mod", a, b), b)
    return call(name, a, b).as_type(FLOAT32) if name in _COMPARISONS else call(name, a, b)


def whole(x: Any) -> Tensor:
    """Indices or sizes as int64. SINGA programs often hold them as floats."""
    values = array_from(x)
    if not is_integer(values.dtype) and (values.dtype == bool or (values != np.floor(values)).any()):
        raise InputError(f"expected whole numbers, not these {values.dtype} values")
    return as_tensor(x, INT64)


def integers(sizes: Any) -> Tensor:
    """A 1-D int64 operand from a number, a Tensor, or a list that mixes the two."""
    if isinstance(sizes, list | tuple) and any(isinstance(size, Tensor) for size in sizes):
        return call("Concat", *map(integers, sizes), axis=0)
    if not isinstance(sizes, Tensor):
        return whole(array_from(sizes).reshape(-1))
    return whole(sizes if sizes.ndim() == 1 else call("Reshape", sizes, [-1]))


def index(x: Tensor, key: Any) -> Tensor:
    """NumPy's indexing by integers, slices, None, `...` and at most one array of indices."""
    keys = _spelled_out(key if isinstance(key, tuple) else (key,), x.ndim())
    on_axes = list(enumerate(k for k in keys if k is not None))
    slices = {axis: _bounds(k) for axis, k in on_axes if isinstance(k, slice) and not _is_everything(k)}
    picks = {axis: whole(k) for axis, k in on_axes if not isinstance(k, slice)}
    if any(k.ndim() for k in picks.values()) and (len(picks) > 1 or len(on_axes) < len(keys)):
        raise InputError("an array of indices can be combined only with slices; index in two steps")
    if slices:
        starts, ends, steps = map(integers, zip(*slices.values(), strict=True))
        x = call("Slice", x, starts, ends, integers(list(slices)), steps)
    for axis in reversed(picks):
        x = call("Gather", x, picks[axis], axis=axis)
    kept = [k for k in keys if k is None or isinstance(k, slice)]
    if new_axes := [axis for axis, k in enumerate(kept) if k is None]:
        return call("Unsqueeze", x, new_axes)
    return x if slices or picks else call("Identity", x)


def _spelled_out(keys: Sequence[Any], rank: int) -> list[Any]:
    spare = rank - sum(k is not None and k is not ... for k in keys)
    if spare < 0 or sum(k is ... for k in keys) > 1:
        raise InputError(f"too many indices for a tensor with {rank} axes")
    return [each for k in keys for each in ([slice(None)] * spare if k is ... else [k])]


def _is_everything(key: slice) -> bool:
    return key.start is None and key.stop is None and key.step is None


def _bounds(key: slice) -> tuple[Any, Any, int]:
    step = 1 if key.step is None else int(key.step)
    first, past = (0, _LAST) if step > 0 else (_LAST, -_LAST)
    return first if key.start is None else key.start, past if key.stop is None else key.stop, step


def line_of(matrix: Tensor, vector: Any, axis: int) -> Tensor:
    """A vector as a column (axis 0) or a row (axis 1) that fits a matrix."""
    line = as_tensor(vector)
    if matrix.ndim() != 2 or line.size() != matrix.shape[axis]:
        kind = "row" if axis else "column"
        raise InputError(f"shape {line.shape} is no {kind} of a matrix of shape {matrix.shape}")
    return line.reshape([1, -1] if axis else [-1, 1])


def repeat(x: Tensor, repeats: int | Sequence[int], axis: int | None) -> Tensor:
    x, axis = (x.reshape([-1]), 0) if axis is None else (x, axis)
    counts = whole(repeats).data
    if not -x.ndim() <= axis < x.ndim() or counts.shape not in ((), (x.shape[axis],)) or (counts < 0).any():
        raise InputError(f"shape {x.shape} cannot be repeated {repeats} times along axis {axis}")
    if counts.ndim or not counts:
        return call("Gather", x, np.arange(x.shape[axis]).repeat(counts), axis=axis)
    # From the size at run time, so that the axis may be exported as a dynamic one.
    positions = call("Range", np.int64(0), call("Shape", x)[axis] * counts, np.int64(1))
    return call("Gather", x, call("Div", positions, counts), axis=axis)
