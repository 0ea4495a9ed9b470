"""Types that cross the border of a subgraph."""

import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.nodes import subgraphs_of
from sonnx_q.graph.shapes import DECLARED_SHAPES
from sonnx_q.ops.registry import Operator
from sonnx_q.passes.infer import infer


def type_body_inputs(node: ir.Node, body: ir.Graph) -> None:
    """A body's inputs have the types of what the node passes; only a scanned slice has a sure shape."""
    body.meta.setdefault(DECLARED_SHAPES, [y.shape for y in body.outputs])
    for value in body.inputs:
        value.shape = None
    if node.domain or node.op_type not in ("Loop", "Scan", "SequenceMap"):
        return
    for inner, outer in zip(body.inputs, node.inputs, strict=False):
        if outer is not None and outer.type is not None:
            is_item = node.op_type == "SequenceMap" and isinstance(outer.type, ir.SequenceType)
            passed = outer.type.elem_type if is_item else outer.type
            if inner.type is None or isinstance(inner.type, ir.TensorType):  # an optional stays one
                inner.type = passed  # type: ignore[assignment]
    if node.op_type == "Loop":
        for inner, dtype in zip(body.inputs, (ir.DataType.INT64, ir.DataType.BOOL), strict=False):
            inner.type = ir.TensorType(dtype)
    elif node.op_type == "Scan" and (count := node.attributes.get_int("num_scan_inputs")):
        axes = node.attributes.get_ints("scan_input_axes") or [0] * count
        for inner, outer, axis in zip(body.inputs[-count:], node.inputs[-count:], axes, strict=False):
            if outer is not None and outer.shape:
                inner.shape = ir.Shape([n for i, n in enumerate(outer.shape) if i != axis % len(outer.shape)])


def infer_leniently(node: ir.Node, op: Operator) -> None:
    """In a body, shapes that do not fit are an error only if the node is ever run."""
    try:
        infer(node, op)
    except InvalidModelError:
        if node.graph is None or DECLARED_SHAPES not in node.graph.meta:
            raise
        shapes = {x: x.shape for x in node.inputs if x is not None and x.const_value is None}
        for x in shapes:
            x.shape = None
        infer(node, op)
        for x, shape in shapes.items():
            x.shape = shape


def type_outputs(node: ir.Node) -> None:
    """What If's branches agree on, and the sequences that SequenceMap makes."""
    bodies = subgraphs_of(node)
    if node.op_type == "SequenceMap":
        for output, result in zip(node.outputs, bodies[0].outputs, strict=True):
            output.type = None if result.type is None else ir.SequenceType(result.type)
    elif node.op_type == "If":
        if {len(body.outputs) for body in bodies} != {len(node.outputs)}:
            raise ValueError(f"both branches must give the node's {len(node.outputs)} outputs")
        for output, a, b in zip(node.outputs, bodies[0].outputs, bodies[1].outputs, strict=True):
            output.type = a.type if a.type == b.type else None
            if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
                output.shape = ir.Shape(
                    [m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)]
                )
