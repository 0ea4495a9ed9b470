"""The shapes that an export declares, and the check that its dynamic axes really are free."""

import math
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from sonnx_q.eager.tape import ArrayType, Origin, Output, TapeNode
from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.export.fused import is_marker
from sonnx_q.formats.dtypes import onnx_type
from sonnx_q.graph.nodes import constant_of
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.registry import find
from sonnx_q.passes.infer import infer


def traced_type(origin: Origin) -> ArrayType | None:
    if isinstance(origin, Output):
        return origin.node.types[origin.position]
    return ArrayType(origin.data.dtype, origin.data.shape) if hasattr(origin.data, "dtype") else None


def infer_all(
    graph: ir.Graph, tape_nodes: Mapping[ir.Node, TapeNode]
) -> Iterator[tuple[ir.Node, InvalidModelError | None]]:
    """Type each node in turn. The trace knows the element types that inference cannot find."""
    for node in graph:
        fault = None
        try:
            infer(node, op := find(node.op_type, node.domain))
            if op.expands and op.shape_rule is not None:
                op.shape_rule(node)
        except InvalidModelError as error:
            fault = error
        if is_marker(node):
            for y, result in zip(node.outputs, node.inputs, strict=False):
                y.shape = None if result is None else result.shape
        for y, traced in zip(
            node.outputs, tape_nodes[node].types if node in tape_nodes else (), strict=False
        ):
            if traced is not None and y.type is None:
                y.type = ir.TensorType(onnx_type(traced.dtype))
        yield node, fault


def check_axes_are_free(
    graph: ir.Graph, tape_nodes: Mapping[ir.Node, TapeNode], traced: Mapping[ir.Value, tuple[int, ...]]
) -> None:
    """Infer shapes with each dynamic axis at twice its traced size, and see that every node follows."""
    declared = {x: x.shape for x in traced if x.shape is not None and not x.shape.is_static()}
    if not declared:
        return
    for x, shape in declared.items():
        x.shape = ir.Shape(
            [n if isinstance(d, int) else 2 * n for d, n in zip(shape, traced[x], strict=True)]
        )
    for node, fault in infer_all(graph, tape_nodes):
        tape_node = tape_nodes.get(node)
        if tape_node is None or tape_node.labels:  # an imported node is as free as its file says
            if fault is not None or (tape_node is not None and _fixed_size(node, tape_node)):
                break
        elif reason := _fixed_size(node, tape_node) or fault:
            raise InputError(
                f"a dynamic axis of {', '.join(repr(x.name) for x in declared)} was baked into {node.name} "
                f"({reason}). x.shape holds plain numbers: take sizes from autograd.shape(x), or use 0 and -1"
            )
    for x, shape in declared.items():
        x.shape = shape


def _fixed_size(node: ir.Node, tape_node: TapeNode) -> str | None:
    """How a Reshape to constant sizes spells out one that has changed, if it does."""
    if node.op_type != "Reshape" or (target := constant_of(node.inputs[1])) is None:
        return None
    assert tape_node.sources[0] is not None
    before, after, now = traced_type(tape_node.sources[0]), tape_node.types[0], sizes_of(node.inputs[0])
    if before is None or after is None or now is None:
        return None
    sizes = target.tolist()
    for axis, (old, new) in enumerate(zip(before.shape, now, strict=False)):
        if not isinstance(new, int) or new == old or sizes[axis : axis + 1] == [0]:
            continue
        spelled_out = any(
            size == old
            and (old > 1 or at == axis)
            and math.prod(after.shape[:at]) == math.prod(before.shape[:axis])
            for at, size in enumerate(sizes)
        )
        if spelled_out or -1 not in sizes:
            return f"it reshapes {list(before.shape)} to the constant {sizes}"
    return None


def output_shape(
    y: ir.Value, rank: int, symbols: set[str | None], declared: ir.Shape | None, named: Mapping[int, str]
) -> ir.Shape:
    """Each size as the caller names it, as the inputs decide it, or as an imported file declares it."""
    inferred = y.shape if y.shape is not None and len(y.shape) == rank else ir.Shape([None] * rank)

    def size(axis: int) -> int | str | None:
        found, stated = inferred[axis], None if declared is None or len(declared) != rank else declared[axis]
        if axis in named:
            return named[axis]
        if isinstance(stated, ir.SymbolicDim) and stated.value and not isinstance(found, int):
            return stated.value
        if isinstance(found, int):
            return found
        if found.value in symbols:
            return found.value
        return stated if isinstance(stated, int) else None

    return ir.Shape([size(axis) for axis in range(rank)])
