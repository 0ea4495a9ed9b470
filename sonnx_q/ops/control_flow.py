"""If, Loop and Scan."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.graph.shapes import DECLARED_SHAPES
from sonnx_q.ops.composing import ints
from sonnx_q.ops.interpreter import Subgraph
from sonnx_q.ops.registry import operator


@operator("If")
def if_(condition: Array, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return tuple((then_branch if condition.item() else else_branch)())


def empty_stack(body: ir.Graph, position: int) -> Array:
    """What an output of the body stacks up to in no iteration."""
    result, declared = body.outputs[position], body.meta.get(DECLARED_SHAPES)
    shape = declared[position] if result.shape is None and declared else result.shape
    sizes = [n if isinstance(n, int) and n >= 0 else 0 for n in shape or ()]
    return np.empty([0, *sizes], dtype_of(result) or FLOAT32)


def _stacked(slices: Sequence[Sequence[Array]], body: ir.Graph) -> list[Array]:
    """One array for each of the body's last outputs, from what it gave in each iteration."""
    positioned = enumerate(slices, len(body.outputs) - len(slices))
    return [np.stack(collected) if collected else empty_stack(body, i) for i, collected in positioned]


@operator("Loop")
def loop(
    trips: Array | None = None, condition: Array | None = None, *carried: Any, body: Subgraph
) -> tuple[Any, ...]:
    count = len(carried)
    if len(body.graph.outputs) <= count:
        raise InvalidModelError(f"the body must give a condition and {count} carried values")
    scanned = body.graph.outputs[1 + count :]
    slices: list[list[Array]] = [[] for _ in scanned]
    going, state = np.array(True) if condition is None else condition, list(carried)
    for step in itertools.count() if trips is None else range(trips.item()):
        if condition is not None and not going.item():
            break
        going, *results = body(np.array(step, np.int64), going, *state)
        state = results[:count]
        for collected, result in zip(slices, results[count:], strict=True):
            collected.append(result)
    return (*state, *_stacked(slices, body.graph))


@operator("Scan")
def scan(
    *inputs: Array,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise InvalidModelError(f"num_scan_inputs is {num_scan_inputs}, but there are {len(inputs)} inputs")
    count = len(inputs) - num_scan_inputs
    state, scanned = list(inputs[:count]), body.graph.outputs[count:]
    sources = [
        np.moveaxis(x, axis, 0)[:: -1 if backward else 1]
        for x, axis, backward in _with_layout(inputs[count:], scan_input_axes, scan_input_directions)
    ]
    if len({len(x) for x in sources}) > 1:
        raise InputError(f"the scanned inputs have different lengths: {[len(x) for x in sources]}")
    slices: list[list[Array]] = [[] for _ in scanned]
    for step in range(len(sources[0])):
        results = body(*state, *(x[step, ...] for x in sources))
        state = results[:count]
        for collected, result in zip(slices, results[count:], strict=True):
            collected.append(result)
    stacks = _with_layout(_stacked(slices, body.graph), scan_output_axes, scan_output_directions)
    return (*state, *(np.moveaxis(y[:: -1 if backward else 1], 0, axis) for y, axis, backward in stacks))


def _with_layout(
    arrays: Sequence[Array], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Array, int, int]]:
    zeros = [0] * len(arrays)
    return list(zip(arrays, axes or zeros, directions or zeros, strict=True))


@scan.upgrade(before=9)
def _(
    g: Builder,
    lengths: Value | None,
    *inputs: Value,
    body: ir.Graph,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
    output_count: int,
) -> tuple[Value, ...]:
    """Opset 8 scans each item of a batch, so it becomes a Scan along the batch around a Scan along time."""
    batched = [*inputs] if lengths is None else [*inputs, lengths]
    count, zero = len(inputs) - num_scan_inputs, ints(0)

    def each(g: Builder, *items: Value) -> list[Value]:
        sources = list(items[count : len(inputs)])
        if lengths is not None:
            length = g("Unsqueeze", items[-1], zero)
            padding = g("Concat", zero, g("Sub", g("Shape", sources[0], end=1), length), axis=0)
            sources = [g("Slice", x, zero, length) for x in sources]
        options: dict[str, Any] = {"num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
        results = list(g.many(output_count, "Scan", *items[:count], *sources, body=body, **options))
        if lengths is not None:
            results[count:] = [g("Pad", y, padding, None, zero) for y in results[count:]]
        return results

    return g.many(
        output_count, "Scan", *batched, body=g.subgraph(len(batched), each), num_scan_inputs=len(batched)
    )
