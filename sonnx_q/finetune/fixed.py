"""Stored floats that belong to a model's formula, and are no weights."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import Array, is_float
from sonnx_q.graph.nodes import both_ways, constant_of, dtype_of, nodes_of
from sonnx_q.graph.shapes import fixed_shape
from sonnx_q.ops.registry import moves, weight_axes
from sonnx_q.passes.constants import Constants

_ROTARY_INPUTS = {
    ("", "RotaryEmbedding"): (1, 2),
    ("com.microsoft", "RotaryEmbedding"): (2, 3),
    ("com.microsoft", "MRotaryEmbedding"): (2, 3),
    ("com.microsoft", "GroupQueryAttention"): (7, 8),
    ("com.microsoft", "SparseAttention"): (9, 10),
}
_ROWS_READ = 8


def rotary_inputs(graph: ir.Graph) -> set[str | None]:
    """The names of what the rotary operators of a file read as their tables."""
    return {
        x.name
        for node in nodes_of(graph)
        for position, x in enumerate(node.inputs)
        if x is not None and position in _ROTARY_INPUTS.get((node.domain, node.op_type), ())
    }


def formula_constants(graph: ir.Graph, constants: Constants) -> dict[ir.Value, str]:
    """With what each is, in a normalized graph."""
    stored = [
        x for x in graph.initializers.values() if (dtype := dtype_of(x)) is not None and is_float(dtype)
    ]
    after_layers = _computed_by_layers(graph, constants)
    found = dict.fromkeys(_sinusoids(stored), "a table of sines or cosines")
    for x in stored:
        readers = list(_readers(x))
        if np.prod(fixed_shape(x) or 0) == 1 and any(_scales_scores(node, constants) for node in readers):
            found[x] = "the scale of attention scores"
        elif np.prod(fixed_shape(x) or 0) == 1 and readers and all(map(_is_under_a_root, readers)):
            found[x] = "an epsilon"
        elif readers and all(_makes_angles(node, after_layers) for node in readers):
            found[x] = "frequencies of positions"
    return found | dict.fromkeys(_input_statistics(graph, constants), "a statistic of the input")


def _is_transparent(node: ir.Node) -> bool:
    return moves(node) is not None or node.op_type in ("Cast", "CastLike", "Concat")


def _readers(x: ir.Value) -> Iterator[ir.Node]:
    """The first nodes that compute with a value."""
    waiting, seen = [x], {x}
    while waiting:
        for node in waiting.pop().consumers():
            if _is_transparent(node) or (node.op_type == "Sqrt" and node.inputs[0] is x):
                waiting += set(node.outputs) - seen
                seen.update(node.outputs)
            elif node.op_type not in ("Shape", "Size"):
                yield node


def _computed_by_layers(graph: ir.Graph, constants: Constants) -> set[ir.Value]:
    found: set[ir.Value] = set()
    for node in graph.all_nodes():
        is_layer = weight_axes(node) is not None and constants.is_constant(node.inputs[1])
        if (is_layer or not found.isdisjoint(node.inputs)) and node.op_type not in ("Shape", "Size"):
            found.update(node.outputs)
    return found


def _scales_scores(node: ir.Node, constants: Constants) -> bool:
    """Whether a Mul or Div is just in front of or behind the product of queries and keys."""

    def is_product(other: ir.Node | None) -> bool:
        return (
            other is not None
            and other.op_type == "MatMul"
            and not any(map(constants.is_constant, other.inputs))
        )

    sources = (x.producer() for x in node.inputs if x is not None)
    return node.op_type in ("Mul", "Div") and any(map(is_product, (*sources, *_readers(node.outputs[0]))))


def _is_under_a_root(node: ir.Node) -> bool:
    return node.op_type == "Add" and [each.op_type for each in node.outputs[0].consumers()] == ["Sqrt"]


def _makes_angles(node: ir.Node, after_layers: set[ir.Value]) -> bool:
    """An activation such as sin(alpha x) has angles too, but they come from a layer, and alpha is learned."""
    if node.op_type not in ("Mul", "Div", "MatMul") or not after_layers.isdisjoint(node.inputs):
        return False
    return {each.op_type for each in _readers(node.outputs[0])} == {"Sin", "Cos"}


def _input_statistics(graph: ir.Graph, constants: Constants) -> Iterator[ir.Value]:
    """The mean and the deviation in (x - mean) / deviation."""
    for centred in (node for x in graph.inputs for node in _readers(x) if node.op_type == "Sub"):
        for scaled in (node for node in centred.outputs[0].consumers() if node.op_type in ("Div", "Mul")):
            for x, deviation in both_ways(scaled):
                if (
                    x is centred.outputs[0]
                    and (mean := centred.inputs[1])
                    and constants.is_constant(deviation)
                ):
                    yield from (mean, deviation)


def _sinusoids(stored: Iterable[ir.Value]) -> Iterator[ir.Value]:
    """Two tables, or two parts of one, with a row for each position and the same cos^2 + sin^2 all over."""
    by_shape: dict[tuple[int, ...], list[tuple[ir.Value, Array]]] = defaultdict(list)
    for x in stored:
        shape = tuple(n for n in fixed_shape(x) or () if n > 1)
        if len(shape) != 2 or (array := constant_of(x)) is None:
            continue
        rows = array.reshape(shape)[:_ROWS_READ].astype(np.float32)
        half = shape[1] // 2
        if _are_on_a_circle(rows[:, :half], rows[:, -half:]) or _are_on_a_circle(rows[:, ::2], rows[:, 1::2]):
            yield x
        elif (rows[0] == rows[0, 0]).all():  # at position 0, all angles are 0
            by_shape[shape].append((x, rows))
    for tables in by_shape.values():
        for (x, a), (y, b) in itertools.combinations(tables, 2):
            yield from (x, y) if _are_on_a_circle(a, b) else ()


def _are_on_a_circle(a: Array, b: Array) -> bool:
    """Binary and constant weights are too, but they have few different angles."""
    if a.shape != b.shape or len(np.unique(np.abs(a))) < _ROWS_READ:
        return False
    radius = np.hypot(a, b)
    return bool(np.allclose(radius, radius.mean(), rtol=0.01, atol=0))
