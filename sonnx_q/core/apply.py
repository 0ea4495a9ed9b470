"""The one place where an operator is computed and recorded."""

import typing
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from sonnx_q.core.registry import Operator
from sonnx_q.core.tape import ArrayType, Link, Mode, keeping, recording
from sonnx_q.core.tensor import Tensor, constant
from sonnx_q.formats.dtypes import is_float, is_integer

_IGNORES_VALUES = {"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"}
_GIVES_POSITIONS = {"ArgMax", "ArgMin", "NonZero"}


def apply(
    op: Operator, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any], output_count: int = 1
) -> list[Tensor]:
    arrays = [None if x is None else x.data for x in inputs]
    if not recording.get():
        return [constant(y) for y in op.compute(arrays, attributes, output_count)]
    captured = {value: x for a in attributes.values() for value, x in getattr(a, "captured", {}).items()}
    operands = [*inputs, *captured.values()]
    wanted = [x is not None and leads_to_a_parameter(x) for x in operands]
    trains = any(wanted) and op.name not in _IGNORES_VALUES
    saves = trains and (Mode.training or keeping.get())
    # A gradient rule may read outputs that the node did not ask for, such as Dropout's mask.
    results = op.compute(
        arrays, attributes, max(output_count, tuple_length(op) or 0) if saves else output_count
    )
    asked = results[:output_count]
    link = Link(
        op,
        attributes,
        [None if x is None else x.origin() for x in inputs],
        {value: x.origin() for value, x in captured.items()},
        [ArrayType(y.dtype, y.shape) if isinstance(y, np.ndarray) else None for y in asked],
        wanted,
        [trains and _takes_a_gradient(op, arrays, wanted, y) for y in asked],
    )
    if saves and any(link.carries):
        link.saved = arrays, results
    requires_grad = any(x is not None and x.requires_grad for x in operands)
    outputs = [constant(y) for y in asked]
    for index, y in enumerate(outputs):
        y.creator, y.output_index, y.requires_grad = link, index, requires_grad
    return outputs


@cache
def tuple_length(op: Operator) -> int | None:
    """None if the definition returns one value; else how many it always returns, or 0 if that varies."""
    returned = typing.get_type_hints(op.form.function).get("return")
    if typing.get_origin(returned) is not tuple:
        return None
    items = typing.get_args(returned)
    return 0 if ... in items or op.form.takes_output_count else len(items)


def leads_to_a_parameter(x: Tensor) -> bool:
    if not x.requires_grad:
        return False
    if x.stores_grad:
        return isinstance(x.data, list) or is_float(x.data.dtype)
    return x.creator is not None and x.creator.carries[x.output_index]


def _takes_a_gradient(op: Operator, inputs: Sequence[Any], wanted: Sequence[bool], y: Any) -> bool:
    """Floats do, and so do the integer codes that stand for floats."""
    if not isinstance(y, np.ndarray):
        return y is not None
    if not is_integer(y.dtype):
        return is_float(y.dtype)
    from_codes = (
        w and isinstance(x, np.ndarray) and is_integer(x.dtype) for x, w in zip(inputs, wanted, strict=False)
    )
    return "Quantize" in op.name or (op.name not in _GIVES_POSITIONS and any(from_codes))
