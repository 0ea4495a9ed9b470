"""ModelOpt casts some operands of a node to a half type, and not others. Here they get one type."""

from collections.abc import Callable

import onnx_ir as ir

from sonnx_q.graph.edit import graphs_of
from sonnx_q.graph.nodes import describe
from sonnx_q.graph.repair import log, newest_opset
from sonnx_q.graph.schemas import parameter_at, schema_of

_FLOAT = ir.DataType.FLOAT
_MIXED = {_FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
_FOUR_BITS = {ir.DataType.FLOAT4E2M1, ir.DataType.INT4, ir.DataType.UINT4}


def may_mix_floats(model: ir.Model) -> bool:
    """Whether the model is of the kind that ModelOpt writes. In any other, a mix is an error."""
    weights = (value.const_value for graph in graphs_of(model.graph) for value in graph.initializers.values())
    return "trt" in model.opset_imports or any(w is not None and w.dtype in _FOUR_BITS for w in weights)


def _cast(value: ir.Value, dtype: ir.DataType, name: str) -> ir.Node:
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    return ir.Node("", "Cast", [value], [ir.AttrInt64("to", int(dtype))], outputs=[result], name=name)


def match_operands(node: ir.Node, free_name: Callable[[str], str], *, to_half: bool) -> None:
    """Cast the operands that must share a type and do not.

    To run a node that type is float32, which loses nothing. A file for a GPU engine wants `to_half`.
    """
    floats = {i: x for i, x in enumerate(node.inputs) if x is not None and x.dtype in _MIXED}
    if len({x.dtype for x in floats.values()}) < 2 or node.domain:
        return
    if (schema := schema_of(node.op_type, newest_opset(""))) is None or not schema.inputs:
        return
    kinds = {i: p.type_str for i in floats if (p := parameter_at(schema.inputs, i)).is_homogeneous}
    for i, kind in kinds.items():
        x, peers = floats[i], {floats[j].dtype for j in kinds if kinds[j] == kind}
        wanted = peers - {_FLOAT} if to_half else {_FLOAT}
        if len(peers) < 2 or len(wanted) > 1 or (dtype := wanted.pop()) in (x.dtype, None):
            continue
        if not to_half:
            log.warning("%s mixes float types; widened %r to float32", describe(node), x.name)
        assert node.graph is not None
        assert dtype is not None
        cast = _cast(x, dtype, free_name(f"{x.name}_f16" if to_half else f"{node.name}~widened{i}"))
        node.graph.insert_before(node, cast)
        node.replace_input_with(i, cast.outputs[0])


def cast_outputs(graph: ir.Graph, declared: list[ir.DataType | None]) -> None:
    """Give each float output the float type that the file promises."""
    for value, dtype in dict(zip(graph.outputs, declared, strict=True)).items():
        if dtype and value.dtype != dtype and {value.dtype, dtype} <= _MIXED and value.producer():
            log.warning("cast output %r from %s to its declared type, %s", value.name, value.dtype, dtype)
            name, value.name = str(value.name), f"{value.name}~uncast"
            graph.append(cast := _cast(value, dtype, name))
            graph.outputs[:] = [cast.outputs[0] if y is value else y for y in graph.outputs]
