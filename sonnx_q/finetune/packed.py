"""Frozen layers whose narrow weights stay packed: each is a small plan, and so is its gradient."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.pipeline import optimized
from sonnx_q.compiler.registry import Lowering
from sonnx_q.finetune.lora import LOOKUPS, ON_THE_WAY, PRODUCTS, weight_path
from sonnx_q.finetune.stored import is_narrow, stored_values
from sonnx_q.formats.dtypes import FLOAT32, Array, DType, numpy_type, onnx_type
from sonnx_q.graph.edit import discard
from sonnx_q.graph.nodes import ancestors, make_attributes, nodes_of, operands
from sonnx_q.graph.shapes import new_symbol, sizes_of
from sonnx_q.kernels.machine import eager_threads
from sonnx_q.ops.contrib.packed_layer import Layer, packed_layer
from sonnx_q.ops.registry import attributes, weight_axes
from sonnx_q.passes.simplify import remove_dead_nodes
from sonnx_q.runtime.program import Program
from sonnx_q.runtime.weights import SharedWeights


class PackedLayer(Layer):
    def __init__(self, graph: ir.Graph, is_lookup: bool, weights: SharedWeights) -> None:
        self.graph, self.is_lookup, self._weights = graph, is_lookup, weights
        self._forward: dict[DType, tuple[Program, ir.Value]] = {}
        self._backward: Program | None = None

    def _optimized(self, dtype: DType) -> ir.Graph:
        graph = self.graph.clone()
        [x] = graph.inputs
        x.type, x.shape = ir.TensorType(onnx_type(dtype)), ir.Shape([None] * (1 if self.is_lookup else 2))
        return optimized(ir.Model(graph, ir_version=0))

    def _compiled(self, dtype: DType) -> tuple[Program, ir.Value]:
        if dtype not in self._forward:
            graph = self._optimized(dtype)
            self._forward[dtype] = Program(Lowering(graph, fast=False), self._weights), graph.outputs[0]
        return self._forward[dtype]

    def result_for(self, dtype: DType) -> ir.Value:
        return self._compiled(dtype)[1]

    def __call__(self, x: Array) -> Array:
        rows = x.shape if self.is_lookup else x.shape[:-1]
        [y] = self._compiled(x.dtype)[0].run([x.reshape(math.prod(rows), *x.shape[len(rows) :])])
        return y.reshape(*rows, *y.shape[1:])

    def input_gradient(self, dy: Array) -> Array:
        if self._backward is None:
            graph = self._optimized(next(iter(self._forward)))
            self._dtype = _transpose_product(graph)
            self._backward = Program(Lowering(graph, fast=False), self._weights)
        rows = dy.reshape(-1, dy.shape[-1])
        if self._dtype == rows.dtype:
            [dx] = self._backward.run([rows])
        else:  # small gradients would vanish in float16
            scale = np.abs(rows).max(initial=np.finfo(FLOAT32).tiny)
            dx = self._backward.run([(rows / scale).astype(self._dtype)])[0].astype(dy.dtype) * scale
        return dx.reshape(*dy.shape[:-1], dx.shape[-1])


def _transpose_product(graph: ir.Graph) -> DType:
    """Turn y = x W + b into dx = dy W', and give the type of both."""
    [product] = (node for node in graph if weight_axes(node))
    w = operands(product, 2)[1]
    is_stored_transposed = bool(attributes(product).get("transB"))
    outputs, inputs = (sizes_of(w) or ())[:: 1 if is_stored_transposed else -1]
    rows = new_symbol()
    dy, dx = ir.val("dy", w.dtype, [rows, outputs]), ir.val("dx", w.dtype, [rows, inputs])
    if not is_stored_transposed:
        transposed = ir.val("transposed", w.dtype, [outputs, inputs])
        graph.append(ir.Node("", "Transpose", [w], make_attributes({"perm": (1, 0)}), outputs=[transposed]))
        w = transposed
    graph.append(ir.Node("", "MatMul", [dy, w], outputs=[dx]))
    graph.outputs[:] = [dx]
    remove_dead_nodes(graph)
    graph.inputs[:] = [dy]
    return numpy_type(w.dtype)


def pack_layers(model: ir.Model) -> None:
    """Put a PackedLayer in the place of each product and lookup that has a narrow weight."""
    numbers = {value: number for number, value in enumerate(stored_values(model.graph))}
    weights = SharedWeights(eager_threads())
    for node in nodes_of(model.graph):
        if (x := _varying_input(node)) is None or (graph := _alone(node, x, numbers)) is None:
            continue
        graph.opset_imports.update(model.opset_imports)
        layer = PackedLayer(graph, node.op_type in LOOKUPS, weights)
        packed = ir.Node(packed_layer.domain, packed_layer.name, [x], make_attributes({"layer": layer}))
        node.append(packed)
        [y], [result] = node.outputs, packed.outputs
        y.replace_all_uses_with(result, replace_graph_outputs=True)
        packed.name, result.name, result.type, result.shape = node.name, y.name, y.type, y.shape
        discard(y)


def _varying_input(node: ir.Node) -> ir.Value | None:
    is_lookup, settings = node.op_type in LOOKUPS, node.attributes
    if node.graph is None or not (is_lookup or node.op_type in PRODUCTS - {"DynamicQuantizeMatMul"}):
        return None
    if any(map(settings.get_int, ("axis", "gather_axis", "transA"))) or settings.get_float("alpha", 1) != 1:
        return None
    weight, x = operands(node, 2)[:: 1 if is_lookup else -1]
    path = weight_path(weight)
    tensor = ir.convenience.get_const_tensor(path[-1]) if path else None
    if tensor is None or not is_narrow(tensor.dtype) or weight_path(x):
        return None
    is_matrix = len(tensor.shape) == 2 or "K" in settings or is_lookup
    return x if (is_matrix and node.op_type != "Gather") or len(path) > 1 else None


def _alone(node: ir.Node, x: ir.Value, numbers: Mapping[ir.Value, int]) -> ir.Graph | None:
    """A copy of the node and of the constants behind it, which are numbered as packed weights go by name."""
    nodes = [*ancestors((y for y in node.inputs if y and y is not x), numbers.__contains__), node]
    values: dict[ir.Value | None, ir.Value | None] = {None: None, x: (start := ir.Value(name="x"))}
    constants, copies = [], []
    for each in nodes:
        for y in each.inputs:
            if y is not None and y not in values:
                if y not in numbers or (y.is_graph_input() and y.const_value is None):
                    return None
                tensor = ir.convenience.get_const_tensor(y)
                constants.append(ir.Value(name=f"{y.name}#{numbers[y]}", const_value=tensor))
                values[y] = constants[-1]
        if each is not node and each.op_type not in ON_THE_WAY:
            return None
        inputs, result = [values[y] for y in each.inputs], ir.Value(name=each.outputs[0].name)
        copies.append(ir.Node(each.domain, each.op_type, inputs, each.attributes.values(), outputs=[result]))
        copies[-1].name, values[each.outputs[0]] = each.name, result
    return ir.Graph([start], copies[-1].outputs, nodes=copies, initializers=constants)
