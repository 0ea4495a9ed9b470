"""ModelOpt narrows some operands of a node and not others. Such a node computes in float32 here."""

from functools import cache

import onnx
import onnx_ir as ir

from sonnx_q.graph.nodes import describe
from sonnx_q.graph.repair import log

_FLOAT = ir.DataType.FLOAT
_MIXED = {_FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
_FOUR_BITS = {ir.DataType.FLOAT4E2M1, ir.DataType.INT4, ir.DataType.UINT4}


def may_mix_floats(model: ir.Model) -> bool:
    """Whether the model is of the kind that ModelOpt writes. In any other, a mix is an error."""
    weights = (value.const_value for value in model.graph.initializers.values())
    return "trt" in model.opset_imports or any(w is not None and w.dtype in _FOUR_BITS for w in weights)


@cache
def _type_parameters(op_type: str) -> list[str]:
    inputs = onnx.defs.get_schema(op_type).inputs if onnx.defs.has(op_type) else []
    return [x.type_str for x in inputs if x.is_homogeneous]


def _cast(value: ir.Value, dtype: ir.DataType, name: str) -> ir.Node:
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    return ir.Node("", "Cast", [value], [ir.AttrInt64("to", int(dtype))], outputs=[result], name=name)


def widen_operands(node: ir.Node) -> None:
    """Cast to float32 the operands that must share a type and do not."""
    dtypes = [None if x is None else x.dtype for x in node.inputs]
    if (
        node.domain
        or len(_MIXED.intersection(dtypes)) < 2
        or not (declared := _type_parameters(node.op_type))
    ):
        return
    assert node.graph is not None
    parameters = [declared[min(i, len(declared) - 1)] for i in range(len(dtypes))]
    for i, x in enumerate(node.inputs):
        peers = {dtype for dtype, p in zip(dtypes, parameters, strict=True) if p == parameters[i] and dtype}
        if x is not None and len(peers) > 1 and peers <= _MIXED and dtypes[i] != _FLOAT:
            log.warning("%s mixes float types; widened %r to float32", describe(node), x.name)
            cast = _cast(x, _FLOAT, f"{node.name}~widened{i}")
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
