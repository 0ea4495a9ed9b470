"""The one place where an operator is computed and recorded."""

import typing
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from sonnx_q.eager.batch import batch_of
from sonnx_q.eager.device import CPU
from sonnx_q.eager.tape import ArrayType, Mode, TapeNode, Variable, keeping, recording
from sonnx_q.formats.dtypes import is_float, is_integer
from sonnx_q.ops.interpreter import Interpreter, Subgraph
from sonnx_q.ops.registry import Operator

_IGNORES_VALUES = {"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"}
_GIVES_POSITIONS = {"ArgMax", "ArgMin", "NonZero"}


def record(
    op: Operator,
    inputs: Sequence[Variable | None],
    attributes: Mapping[str, Any],
    output_count: int,
    known: list[Any] | None = None,
) -> tuple[list[Any], TapeNode | None, bool]:
    """The results, their node on the tape if it is recording, and whether they require a gradient.

    Results that are `known` already, from a kernel for several operators, are not computed.
    """
    arrays = [None if x is None else x.data for x in inputs]
    bodies = {name: body for name, body in attributes.items() if isinstance(body, Subgraph)}
    captured = {value: x for body in bodies.values() for value, x in body.captured.items()}
    if bodies:
        attributes = {**attributes, **{name: _on_arrays(body) for name, body in bodies.items()}}
    # In training, an imported random operator draws from the device, whose state a checkpoint holds.
    is_unseeded = (
        op.random and Mode.training and "seed" in op.form.defaults and attributes.get("seed") is None
    )
    seeded = {**attributes, "seed": CPU._next_seed()} if is_unseeded else attributes
    if not recording.get():
        return known or op.compute(arrays, seeded, output_count), None, False
    operands = [*inputs, *captured.values()]
    wanted = [x is not None and leads_to_a_parameter(x) for x in operands]
    trains = any(wanted) and op.name not in _IGNORES_VALUES
    saves = trains and (Mode.training or keeping.get())
    # A gradient rule may read outputs that the node did not ask for, such as Dropout's mask.
    count = max(output_count, tuple_length(op) or 0) if saves else output_count
    results = known or op.compute(arrays, seeded, count)
    asked, batch = results[:output_count], batch_of(operands)
    tape_node = TapeNode(
        op,
        attributes,
        [None if x is None else batch.link(x) if batch else x.origin() for x in inputs],
        {value: x.origin() for value, x in captured.items()},
        [ArrayType(y.dtype, y.shape) if isinstance(y, np.ndarray) else None for y in asked],
        wanted,
        [trains and _takes_a_gradient(op, arrays, wanted, y) for y in asked],
        batch,
    )
    if saves and any(tape_node.carries):
        tape_node.saved = arrays, results
    return asked, tape_node, any(x is not None and x.requires_grad for x in operands)


def _on_arrays(body: Subgraph) -> Subgraph:
    return Subgraph(body.graph, {value: x.data for value, x in body.captured.items()}, Interpreter())


@cache
def tuple_length(op: Operator) -> int | None:
    """None if the definition returns one value; else how many it always returns, or 0 if that varies."""
    returned = typing.get_type_hints(op.form.function).get("return")
    if typing.get_origin(returned) is not tuple:
        return None
    items = typing.get_args(returned)
    return 0 if ... in items or op.form.takes_output_count else len(items)


def leads_to_a_parameter(x: Variable) -> bool:
    if not x.requires_grad:
        return False
    if x.stores_grad:
        return isinstance(x.data, list) or is_float(x.data.dtype) or x.is_codes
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
    return op.makes_codes or (op.name not in _GIVES_POSITIONS and any(from_codes))
