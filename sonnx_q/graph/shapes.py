"""What is known of a value's shape. Two sizes with one symbol are equal in every run."""

import itertools
import math
from collections import Counter
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.nodes import constant_of, dtype_of

Size: TypeAlias = int | str
MOST_FOLLOWED = 64
"""The longest integer tensor that inference follows entry by entry."""
DECLARED_SHAPES = "declared_shapes"
"""The key in a body's `meta` for its outputs' shapes in the file. A loop that never runs has no others."""
_FOLLOWED = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_serial = itertools.count()


def new_symbol() -> str:
    return f"s{next(_serial)}"


def _factors(size: Size) -> tuple[int, Counter[str]]:
    parts = str(size).split("*")
    return math.prod(int(n) for n in parts if n.isdigit()), Counter(s for s in parts if not s.isdigit())


def _as_size(number: int, symbols: Counter[str]) -> Size:
    if not symbols or not number:
        return number
    return "*".join([str(number)] * (number != 1) + sorted(symbols.elements()))


def product_of(*sizes: Size) -> Size:
    """A product is a symbol too, such as "12*s0", and is always spelled the same."""
    return _as_size(*_factors("*".join(map(str, [1, *sizes]))))


def quotient_of(a: Size, b: Size) -> Size | None:
    """None unless b is a factor of a."""
    (m, above), (n, below) = _factors(a), _factors(b)
    return _as_size(m // n, above - below) if n and m % n == 0 and below <= above else None


def is_zero_with(a: Size, b: Size) -> bool:
    """Whether b is 0 whenever a symbol of a is."""
    return _factors(a)[1] <= _factors(b)[1]


def sizes_of(value: ir.Value | None) -> tuple[Size, ...] | None:
    """A tensor's shape as integers and symbols, if its rank is known."""
    if value is None or (shape := value.shape) is None or not isinstance(value.type, ir.TensorType):
        return None
    return tuple([size if isinstance(size, int) else size.value or new_symbol() for size in shape.dims])


def entries_of(value: ir.Value | None) -> Array | None:
    """A short list of integers, as an object array of numbers, symbols of sizes, and None for the unknown."""
    if value is None or value.dtype not in _FOLLOWED or (sizes := sizes_of(value)) is None or len(sizes) > 1:
        return None
    if sizes and not (isinstance(sizes[0], int) and sizes[0] <= MOST_FOLLOWED):
        return None
    if (constant := constant_of(value)) is not None:
        return constant.astype(object)
    entries = value.meta.get("entries")
    return np.full([int(size) for size in sizes], None) if entries is None else entries


def listed_entries(value: ir.Value | None) -> list[Any] | None:
    """Those of a value with one axis, such as a Reshape's target."""
    entries = entries_of(value)
    return None if entries is None or entries.ndim != 1 else entries.tolist()


def rank_of(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def is_last_axis(axis: int, value: ir.Value | None) -> bool:
    return axis == -1 or axis + 1 == rank_of(value)


def may_broadcast(value: ir.Value, against: ir.Value) -> bool:
    """Whether the graph shows that `value` can have fewer elements than `against`, or shows nothing."""
    own, other = sizes_of(value), sizes_of(against)
    if own is None or other is None:
        return True
    return len(own) < len(other) or any(a == 1 != b for a, b in zip(own[::-1], other[::-1], strict=False))


def surely_covers(x: ir.Value, operand: ir.Value) -> bool:
    """Whether the graph shows that broadcasting with `operand` leaves the shape of `x` as it is."""
    own, other = sizes_of(x), sizes_of(operand)
    if own is None or other is None or len(other) > len(own):
        return False
    return all(b in (1, a) for a, b in zip(own[::-1], other[::-1], strict=False))


def fixed_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """The shape, if every size is known and above zero."""
    sizes = sizes_of(value)
    known = tuple(n for n in sizes or () if isinstance(n, int) and n > 0)
    return known if known == sizes else None


def known_entries(value: ir.Value) -> Array | None:
    """Inference knows some shapes whole, though the tensors that have them vary."""
    entries = value.meta.get("entries") if value.dtype in _FOLLOWED else None
    if entries is None or entries_of(value) is None or not all(isinstance(n, int) for n in entries.flat):
        return None
    return entries.astype(dtype_of(value))


def known_array(value: ir.Value | None) -> Array | None:
    if value is None:
        return None
    return known_entries(value) if value.const_value is None else constant_of(value)
