"""Raise the opset of a model, leaving its weights, names and other nodes as they are."""

from functools import lru_cache

import onnx
import onnx.version_converter
import onnx_ir as ir

from sonnx_q.errors import UnsupportedError
from sonnx_q.graph.edit import DERIVED_FROM, Names
from sonnx_q.graph.nodes import describe, nodes_of, subgraphs_of
from sonnx_q.graph.schemas import schema_of
from sonnx_q.passes.inline import inline_functions

_MOST_SHOWN = 64  # a constant with more entries is a weight, on which no conversion depends
_SAME_FORM = {"Constant", "DequantizeLinear", "QuantizeLinear"}  # and exporters use them ahead of their opset

# Before opset 11, the nearest pixel was found by rounding up along axes that shrink, and down along others.
_SHRINK_THEN_GROW = """resize () => (float[] y) {
    one = Constant<value = float {1}>()
    roi = Constant<value = float[0] {}>()
    down = Min("in 1", one)
    up = Max("in 1", one)
    shrunk = Resize<nearest_mode = "ceil">("in 0", roi, down)
    y = Resize(shrunk, roi, up)
}"""
# Before opset 13, it took all axes from `axis` on as one. The converter knows that only from onnx 1.24 on.
_FLAT_HARDMAX = """hardmax () => (float[] y) {
    rows = Flatten<axis = %d>("in 0")
    hot = Hardmax(rows)
    shape = Shape("in 0")
    y = Reshape(hot, shape)
}"""


def raise_opset(model: ir.Model, version: int) -> None:
    """In place, to at least `version`. Call `inline_functions` and `annotate` first: ranks matter."""
    if version > onnx.defs.onnx_opset_version():
        raise UnsupportedError(f"opset {version} is unknown; the newest is {onnx.defs.onnx_opset_version()}")
    if (old := model.opset_imports.setdefault("", version)) >= version:
        return
    inline_functions(model)
    names = Names(model.graph)
    for node in nodes_of(model.graph):
        if _may_change(node, old, version):
            _convert(node, old, version, names)
    model.opset_imports[""] = version


def _may_change(node: ir.Node, old: int, new: int) -> bool:
    before, after = schema_of(node.op_type, old), schema_of(node.op_type, new)
    if node.domain or node.op_type in _SAME_FORM or before is None or after is None:
        return False
    if (node.op_type, before.since_version) == ("Scan", 8):
        raise UnsupportedError(f"{describe(node)}: the batched Scan of opset 8 has no form in opset {new}")
    return before.since_version != after.since_version and not any(True for _ in subgraphs_of(node))


def _convert(node: ir.Node, old: int, new: int, names: Names) -> None:
    if old < 11 and _may_shrink_by_nearest(node):
        _splice(node, onnx.parser.parse_graph(_SHRINK_THEN_GROW), names, old)
        return
    if node.op_type == "Hardmax" and old < 13 <= new:
        _splice(node, onnx.parser.parse_graph(_FLAT_HARDMAX % node.attributes.get_int("axis", 1)), names, old)
        return
    alone = _alone(node, old)
    try:
        converted = _converted(alone.SerializeToString(), new)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(f"{describe(node)} cannot go from opset {old} to {new}: {error}") from error
    if list(converted.node) != list(alone.graph.node):
        _splice(node, converted, names, old)


def _may_shrink_by_nearest(node: ir.Node) -> bool:
    if node.op_type != "Resize" or node.attributes.get_string("mode", "nearest") != "nearest":
        return False
    scales = None if node.inputs[-1] is None else ir.convenience.get_const_tensor(node.inputs[-1])
    return scales is None or bool((scales.numpy() < 1).any())


def _alone(node: ir.Node, opset: int) -> onnx.ModelProto:
    """A model of this node only. Its names are generic, so that the layers of a model share an answer."""
    proto = onnx.NodeProto(op_type=node.op_type)
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    proto.input.extend("" if x is None else f"in {i}" for i, x in enumerate(node.inputs))
    proto.output.extend(f"out {i}" if y.name else "" for i, y in enumerate(node.outputs))
    graph = onnx.GraphProto(name="alone", node=[proto])
    for name, x in zip(proto.input, node.inputs, strict=True):
        if x is not None:
            graph.input.append(_declared(name, x))
            if (tensor := ir.convenience.get_const_tensor(x)) is not None and tensor.size <= _MOST_SHOWN:
                graph.initializer.append(ir.serde.serialize_tensor(tensor))
                graph.initializer[-1].name = name
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in proto.output if name)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])


def _declared(name: str, value: ir.Value) -> onnx.ValueInfoProto:
    sizes = (
        None if value.shape is None else ir.Shape([n if isinstance(n, int) else None for n in value.shape])
    )
    return ir.serde.serialize_value(ir.Value(name=name, type=value.type, shape=sizes))


@lru_cache(maxsize=1024)
def _converted(model: bytes, version: int) -> onnx.GraphProto:
    return onnx.version_converter.convert_version(onnx.ModelProto.FromString(model), version).graph


def _splice(node: ir.Node, converted: onnx.GraphProto, names: Names, old: int) -> None:
    graph, base = node.graph, node.outputs[0].name
    assert isinstance(graph, ir.Graph)
    values: dict[str, ir.Value | None] = {"": None} | {f"in {i}": x for i, x in enumerate(node.inputs)}
    steps = [
        onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
        for tensor in converted.initializer
        if tensor.name not in values
    ]
    steps += converted.node
    heir = next((step for step in reversed(steps) if step.op_type == node.op_type), steps[-1])
    for step in steps:
        attributes = [ir.serde.deserialize_attribute(attribute) for attribute in step.attribute]
        outputs = [ir.Value(name=name and names.value(f"{base}_{step.op_type}")) for name in step.output]
        made = ir.Node("", step.op_type, [values[name] for name in step.input], attributes, outputs=outputs)
        if step is heir:
            made.name, made.doc_string = node.name, node.doc_string
            made.metadata_props.update(node.metadata_props)
        elif node.name:
            made.name = names.node(f"{node.name}_{step.op_type}")
        if step.op_type == "Resize" and old < 11:  # the converter leaves the later defaults, which differ
            made.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            made.attributes.setdefault("nearest_mode", ir.AttrString("nearest_mode", "floor"))
        made.meta["origin"] = describe(node)
        made.meta[DERIVED_FROM] = [*node.meta.get(DERIVED_FROM, ()), (node.name, node.op_type)]
        graph.insert_before(node, made)
        values.update((name, y) for name, y in zip(step.output, outputs, strict=True) if name)
    results = [y for y in node.outputs if y.name]
    for before, declared in zip(results, converted.output, strict=True):
        after = values[declared.name]
        assert after is not None
        after.name, after.type, after.shape = before.name, before.type, before.shape
        before.replace_all_uses_with(after, replace_graph_outputs=True)
    graph.remove(node, safe=True)
