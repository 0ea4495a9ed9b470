"""Store weights as NVFP4: replace each `TRT_FP4QDQ` marker by two DequantizeLinear nodes."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from sonnx_q.errors import InputError, InvalidModelError, UnsupportedError
from sonnx_q.formats.dtypes import E2M1, E4M3, FLOAT32, Array, numpy_type
from sonnx_q.formats.table import Encoded, number_format
from sonnx_q.graph.builder import Inserter, NodeBuilder
from sonnx_q.graph.edit import Names, Namespace, discard
from sonnx_q.graph.nodes import (
    all_nodes,
    attributes_of,
    error_context,
    nodes_of,
)
from sonnx_q.graph.quantized import QuantizedTensor, StoredTensor, Suffixes
from sonnx_q.graph.weights import array_of
from sonnx_q.ops.registry import find
from sonnx_q.passes.annotate import annotate
from sonnx_q.passes.inline import inline_functions
from sonnx_q.passes.mixed_floats import match_operands
from sonnx_q.passes.raise_opset import raise_opset
from sonnx_q.quantization.qdq_utils._make import exactly
from sonnx_q.quantization.qdq_utils._rewrite import is_standard, rewriting, stored, tensor_in

_MARKER = "TRT_FP4QDQ"
_NVFP4 = number_format("nvfp4")
_SUFFIXES = Suffixes("_f4", "_f8_scale", "_f8_scale_f32_scale", block_scale="_f32_scale")
_PRECISIONS = {"Float": ir.DataType.FLOAT, "Half": ir.DataType.FLOAT16, "BFloat16": ir.DataType.BFLOAT16}
_FLOATS = set(_PRECISIONS.values())


def _decoded(g: NodeBuilder, stored: StoredTensor, weight: str, dtype: ir.DataType, names: Names) -> ir.Value:
    """Its two nodes have the names that ModelOpt gives them."""
    y = stored.to_graph(g, numpy_type(dtype))
    y.type, y.shape = ir.TensorType(dtype), stored.codes.shape
    codes = QuantizedTensor.from_graph(y)
    assert codes is not None
    scales = QuantizedTensor.from_graph(codes.scale)
    assert scales is not None
    codes.scale.type, codes.scale.shape = scales.scale.type, scales.codes.shape
    scales.node.name = names.node(f"{weight}_DequantizeLinear")
    codes.node.name = names.node(f"{weight}_DequantizeLinear_1")
    return y


def fp4qdq_to_2dq(onnx_model: onnx.ModelProto) -> onnx.ModelProto:
    """Encode each weight behind a `TRT_FP4QDQ` marker as NVFP4. Changes `onnx_model`, and returns it.

    Raises:
        UnsupportedError: If a marker reads anything but a stored float weight.

    Example:
        >>> [node.op_type for node in qdq_utils.fp4qdq_to_2dq(onnx.load("marked.onnx")).graph.node]
        ['DequantizeLinear', 'DequantizeLinear']
    """
    with rewriting(onnx_model) as model:
        if any(node.op_type == _MARKER for node in all_nodes(model)):
            inline_functions(model)
            names, cache = Names(model.graph), dict[tuple[object, ...], StoredTensor]()
            for node in nodes_of(model.graph):
                if node.op_type == _MARKER:
                    with error_context(node, InvalidModelError):
                        _replace_marker(node, names, cache)
            annotate(model, lambda node: match_operands(node, names.value, to_half=True))
            raise_opset(model, _NVFP4.lowest_opset)
    return onnx_model


def _replace_marker(marker: ir.Node, names: Names, cache: dict[tuple[object, ...], StoredTensor]) -> None:
    (x,), (y,) = marker.inputs, marker.outputs
    cast = None if x is None else x.producer()
    cast = cast if cast is not None and is_standard(cast, "Cast") else None
    if (weight := stored(x if cast is None else cast.inputs[0])) is None:
        raise UnsupportedError(f"its input {x and x.name!r} is not a stored weight")
    tensor, name = tensor_in(weight), str(weight.name)
    dtype = tensor.dtype if cast is None else ir.DataType(cast.attributes["to"].as_int())
    if dtype not in _FLOATS:
        raise UnsupportedError(f"weight {name!r} is {dtype.name}; expected FLOAT, FLOAT16 or BFLOAT16")
    layout = {"axis": -1, "block_size": 16}
    layout = {key: marker.attributes.get_int(key, default) for key, default in layout.items()}
    if layout["block_size"] < 1:
        raise InvalidModelError(f"block_size must be positive, not {layout['block_size']}")
    if (key := (weight, dtype, *layout.values())) not in cache:
        values = array_of(tensor)
        if cast is not None:
            (values,) = find("Cast").compute([values], attributes_of(cast))
        assert isinstance(weight.graph, ir.Graph)
        g = Inserter(marker, names, name, home=weight.graph)
        cache[key] = StoredTensor(g, _NVFP4.encode(values, **layout), name, _SUFFIXES)
    output = _decoded(Inserter(marker, names, name), cache[key], name, dtype, names)
    y.replace_all_uses_with(output, replace_graph_outputs=True)
    output.name = y.name
    discard(y)


def replace_fp4qdq_with_2dq(
    graph: onnx.GraphProto,
    node: onnx.NodeProto,
    initializer_indices: Mapping[str, int],
    value_info_map: Mapping[str, onnx.ValueInfoProto],
    graph_inputs: Collection[str],
    w_f4: Array,
    sw_f32_per_tensor: Array,
    sw_f8_per_block: Array,
    precision_dtype: str,
    block_size: int,
) -> None:
    """In place: put two DequantizeLinear nodes of the given arrays where a marker is.

    The float weight stays, and the model needs opset 23: `fp4qdq_to_2dq` sees to both.

    Args:
        graph: The graph to change.
        node: Its `TRT_FP4QDQ` marker.
        initializer_indices: Its keys are names that new values must not take.
        value_info_map: Likewise.
        graph_inputs: More such names.
        w_f4: The codes: float4_e2m1fn, floats that it holds exactly, or uint8 bit patterns, packed or not.
        sw_f32_per_tensor: The one scale of the block scales.
        sw_f8_per_block: A float8_e4m3fn scale for each block along the last axis, or floats or bit patterns.
        precision_dtype: That of the result: "Float", "Half" or "BFloat16".
        block_size: The codes in a block.

    Example:
        >>> graph = onnx.load("marked.onnx").graph
        >>> arrays = np.float32([[1, 2, 3, 6]]), np.float32(1), np.float32([[1]])
        >>> qdq_utils.replace_fp4qdq_with_2dq(graph, graph.node[0], {}, {}, [], *arrays, "Float", 16)
        >>> [node.name for node in graph.node]
        ['w_DequantizeLinear', 'w_DequantizeLinear_1']
    """
    if precision_dtype not in _PRECISIONS:
        raise InputError(f"precision_dtype is {precision_dtype!r}; expected one of {', '.join(_PRECISIONS)}")
    if (position := next((i for i, each in enumerate(graph.node) if each == node), None)) is None:
        raise InputError(f"graph {graph.name!r} does not hold the node {node.name!r}")
    weight, held = node.input[0], {tensor.name: tensor for tensor in graph.initializer}
    shape = tuple(held[weight].dims) if weight in held else None
    encoded = _given(weight, shape, w_f4, sw_f8_per_block, sw_f32_per_tensor, block_size)
    # The nodes and constants are made in a graph of their own, and then moved to the caller's.
    scratch = ir.Graph([], [], nodes=[end := ir.Node("", _MARKER, [], num_outputs=0)])
    names = Names(scratch)
    stored_weight = StoredTensor(g := Inserter(end, names, weight), encoded, weight, _SUFFIXES)
    tensors = [ir.serde.serialize_tensor(tensor_in(constant)) for constant in scratch.initializers.values()]
    # A second marker of one weight finds its constants there already.
    tensors = [tensor for tensor in tensors if held.get(tensor.name) != tensor]
    taken = {*initializer_indices, *value_info_map, *graph_inputs, *held}
    taken.update(name for each in graph.node for name in each.output)
    if clash := next((tensor.name for tensor in tensors if tensor.name in taken), None):
        raise InputError(f"the graph already has another value named {clash!r}")
    names.value, names.node = Namespace(taken), Namespace(each.name for each in graph.node)
    _decoded(g, stored_weight, weight, _PRECISIONS[precision_dtype], names).name = node.output[0]
    scratch.remove(end)
    for tensor in tensors:
        graph.initializer.add().CopyFrom(tensor)
    del graph.node[position]
    for decoder in reversed(scratch):
        graph.node.insert(position, ir.serde.serialize_node(decoder))
        _declare(graph, ir.serde.serialize_value(decoder.outputs[0]))


def _declare(graph: onnx.GraphProto, value: onnx.ValueInfoProto) -> None:
    declared = [each for each in (*graph.value_info, *graph.output) if each.name == value.name]
    for each in declared or [graph.value_info.add()]:
        each.CopyFrom(value)


def _given(
    weight: str,
    shape: tuple[int, ...] | None,
    codes: Array,
    scales: Array,
    tensor_scale: Array,
    block_size: int,
) -> Encoded:
    """The caller's arrays in their true types. uint8 holds bit patterns, and codes may come packed."""
    codes, scales, tensor_scale = np.asarray(codes), np.asarray(scales), np.asarray(tensor_scale, FLOAT32)
    if block_size < 1 or tensor_scale.size != 1:
        raise InputError(f"expected a positive block_size and one tensor scale for {weight!r}")
    if shape is None:  # the weight belongs to an enclosing graph
        is_packed = codes.dtype == np.uint8 and codes.size * 2 == scales.size * block_size
        shape = (*scales.shape[:-1], scales.shape[-1] * block_size) if is_packed else codes.shape
    if codes.dtype == np.uint8 and codes.shape != shape and codes.size == (math.prod(shape) + 1) // 2:
        codes = ir.PackedTensor(codes.reshape(-1), ir.DataType.FLOAT4E2M1, shape=shape).numpy()
    elif codes.dtype == np.uint8 and codes.max(initial=0) < 16:
        codes = codes.view(E2M1)
    codes = exactly(codes, E2M1, "w_f4")
    scales = scales.view(E4M3) if scales.dtype == np.uint8 else exactly(scales, E4M3, "sw_f8_per_block")
    blocks = (*shape[:-1], -(-shape[-1] // block_size)) if shape else None
    if codes.shape != shape or scales.shape != blocks:
        raise InputError(
            f"weight {weight!r} needs w_f4 of shape {shape} and sw_f8_per_block of shape {blocks}, "
            f"not {codes.shape} and {scales.shape}"
        )
    return Encoded(codes, scales, tensor_scale.reshape(()), -1, block_size)
