"""Store weights quantized: fold each QuantizeLinear of a constant."""

import hashlib
from collections.abc import Hashable

import numpy as np
import onnx
import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.edit import Names, discard, is_read
from sonnx_q.graph.nodes import attributes_of, error_context, nodes_of, tensor_of
from sonnx_q.graph.schemas import lowest_opset
from sonnx_q.graph.weights import array_of
from sonnx_q.ops.registry import find
from sonnx_q.passes.annotate import annotate
from sonnx_q.passes.inline import inline_functions
from sonnx_q.passes.raise_opset import raise_opset
from sonnx_q.passes.simplify import passed_on
from sonnx_q.quantization.qdq_utils._rewrite import is_standard, rewriting, stored, tensor_in

_QUANTIZERS = {
    ("", "QuantizeLinear"),
    ("com.microsoft", "QuantizeLinear"),
    ("trt", "QuantizeLinear"),
    ("trt", "TRT_INT4QuantizeLinear"),
}


def qdq_to_dq(onnx_model: onnx.ModelProto, verbose: bool = False) -> onnx.ModelProto:
    """Replace each QuantizeLinear of a weight by its result. Changes `onnx_model`, and returns it.

    A weight keeps its name, unless something else still reads its float values.
    `verbose` prints how many were replaced.

    Example:
        >>> graph = gs.import_onnx(onnx.load("model.onnx"))
        >>> qdq_utils.insert_qdq_nodes(graph, {"scores.W": np.full(10, 0.1)}, graph.tensors())
        >>> stored = qdq_utils.qdq_to_dq(gs.export_onnx(graph), verbose=True)
        Folded 1 QuantizeLinear nodes into their weights
    """
    with rewriting(onnx_model) as model:
        if any(_is_quantizer(node) for f in model.functions.values() for node in nodes_of(f.graph)):
            inline_functions(model)
        annotate(model)
        _remove_idle_casts(model.graph)
        folder, count = _Folder(Names(model.graph)), 0
        for node in nodes_of(model.graph):
            if is_standard(node, "Cast"):
                folder.cast(node)
            elif _is_quantizer(node):
                count += folder.quantize(node)
        raise_opset(model, _opset_needed(model))
    if verbose:
        print(f"Folded {count} QuantizeLinear nodes into their weights")
    return onnx_model


def _is_quantizer(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in _QUANTIZERS


def _opset_needed(model: ir.Model) -> int:
    """Exporters write blocks and 4-bit types at opsets that do not have them yet."""
    opset = model.opset_imports.get("", 1)
    for node in nodes_of(model.graph):
        if is_standard(node, "QuantizeLinear", "DequantizeLinear"):
            opset = lowest_opset(node, opset) or opset
    return opset


def _remove_idle_casts(graph: ir.Graph) -> None:
    for node in nodes_of(graph):
        x = passed_on(node) if is_standard(node, "Cast") else None
        if x is not None and not (y := node.outputs[0]).is_graph_output():
            y.replace_all_uses_with(x)
            discard(y)


class _Folder:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._codes: dict[Hashable, ir.Value] = {}

    def cast(self, node: ir.Node) -> None:
        (x,), (y,) = node.inputs, node.outputs
        if y.is_graph_output() or (weight := stored(x)) is None or not y.dtype:
            return
        tensor, attributes = tensor_in(weight), attributes_of(node)

        # Lazy, so that only one weight at a time is held in the type that it is quantized from.
        def cast() -> ir.TensorProtocol:
            return tensor_of(find("Cast").compute([array_of(tensor)], attributes)[0])

        if _is_worth_folding(node, tensor):
            folded = ir.LazyTensor(cast, y.dtype, ir.Shape(tensor.shape.numpy()))
            self._replace(node, weight, self._add(folded, node, weight))

    def quantize(self, node: ir.Node) -> bool:
        operands = [stored(x) for x in node.inputs]
        if any(found is None and x is not None for found, x in zip(operands, node.inputs, strict=True)):
            return False
        weight, *others = operands
        assert weight is not None
        parameters = [None if x is None else array_of(tensor_in(x)) for x in others]
        attributes = attributes_of(node)
        if node.op_type == "TRT_INT4QuantizeLinear" and not any(others[1:]):
            attributes["output_dtype"] = int(ir.DataType.INT4)
        key = (weight, *map(_digest, parameters), *sorted(attributes.items()))
        if key not in self._codes or node.outputs[0].is_graph_output():
            with error_context(node, InvalidModelError):
                (codes,) = find("QuantizeLinear").compute(
                    [array_of(tensor_in(weight)), *parameters], attributes
                )
            made = self._add(tensor_of(codes), node, weight)
            if not node.outputs[0].is_graph_output():
                self._codes[key] = made
        else:
            made = self._codes[key]
        self._replace(node, weight, made)
        return True

    def _add(self, tensor: ir.TensorProtocol, node: ir.Node, weight: ir.Value) -> ir.Value:
        """An initializer beside `weight`, for the node's output."""
        output = node.outputs[0]
        graph = node.graph if output.is_graph_output() else weight.graph
        assert isinstance(graph, ir.Graph)
        name = str(output.name) if graph is node.graph else self._names.value(str(output.name))
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        graph.register_initializer(value)
        return value

    def _replace(self, node: ir.Node, weight: ir.Value, result: ir.Value) -> None:
        node.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
        discard(node.outputs[0])
        if not is_read(weight) and not result.is_graph_output():
            result.name = weight.name


def _is_worth_folding(cast: ir.Node, weight: ir.TensorProtocol) -> bool:
    """A weight that is stored in few bits stays so, unless it is about to be quantized."""
    (y,) = cast.outputs
    if y.dtype is None or ir.DataType.STRING in (weight.dtype, y.dtype):
        return False
    grows = y.dtype.bitwidth > weight.dtype.bitwidth and len(weight.shape) > 1
    return not grows or all(
        reader.op_type.endswith(("QuantizeLinear", "DequantizeLinear")) for reader in y.consumers()
    )


def _digest(parameter: Array | None) -> Hashable:
    if parameter is None:
        return None
    return parameter.dtype, parameter.shape, hashlib.sha256(np.ravel(parameter).view(np.uint8).data).digest()
