"""Low-rank adapters, as nodes beside a file's linear layers: y = x W + (alpha / rank) x A B."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from sonnx_q.graph.builder import Inserter
from sonnx_q.graph.edit import Names, Namespace, graphs_of, values_of
from sonnx_q.graph.nodes import nodes_of
from sonnx_q.graph.shapes import fixed_shape
from sonnx_q.passes.normalize import normalize

PRODUCTS = {"MatMul", "Gemm", "MatMulNBits", "MatMulBnb4", "DynamicQuantizeMatMul"}
"""Of floats in the first input, and a weight in the second."""
LOOKUPS = {"Gather", "GatherBlockQuantized"}
ON_THE_WAY = {"Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Reshape", "Transpose"}
"""Between a stored weight and its layer."""
UNADAPTABLE = {
    *("MatMulInteger", "MatMulIntegerToFloat", "QLinearMatMul", "QGemm", "FusedMatMul", "FusedGemm"),
    *(
        "MatMulBlockQuantizedFp4Weight",
        "MatMulBlockQuantizedFp8Weight",
        "Attention",
        "QAttention",
        "MoE",
        "QMoE",
    ),
    *("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"),
}
_ADAPTER = re.compile(r"\.lora_[AB]$")
_FLOAT = ir.DataType.FLOAT


class Linear(NamedTuple):
    """One weight, and the nodes that multiply by it. The branches of an If often share one."""

    name: str
    """The stored weight's, made unique."""
    node_names: tuple[str | None, ...]
    nodes: tuple[int, ...]
    """By position in `nodes_of`."""
    inputs: int
    outputs: int
    dtype: ir.DataType
    is_tied: bool
    """It is an embedding table too."""


class Lora(NamedTuple):
    rank: int
    alpha: float
    layers: tuple[Linear, ...]

    @property
    def names(self) -> list[str]:
        return [name for layer in self.layers for name in names_of(layer)]

    def shapes_of(self, layer: Linear) -> dict[str, tuple[int, int]]:
        down, up = names_of(layer)
        return {down: (layer.inputs, self.rank), up: (self.rank, layer.outputs)}


def names_of(layer: Linear) -> tuple[str, str]:
    return f"{layer.name}.lora_A", f"{layer.name}.lora_B"


def weight_path(value: ir.Value | None) -> list[ir.Value]:
    """From an operand back to the tensor that the file stores for it. Empty if there is none."""
    path = []
    while value is not None:
        path.append(value)
        if (node := value.producer()) is None or node.op_type == "Constant":
            return path if node is not None or value.const_value is not None else []
        value = node.inputs[0] if node.op_type in ON_THE_WAY else None
    return []


def linear_layers(model: ir.Model, twin: ir.Model) -> list[Linear]:
    """`twin` is another copy of the model, which is used up to find types and shapes."""
    graphs = dict(zip(graphs_of(model.graph), graphs_of(twin.graph), strict=True))
    normalize(twin)
    typed = {graph: {x.name: x for x in values_of(other)} for graph, other in graphs.items()}
    nodes, unique = nodes_of(model.graph), Namespace(_adapted(model.graph))
    tables = {path[-1] for node in nodes if node.op_type in LOOKUPS and (path := weight_path(node.inputs[0]))}
    found: dict[tuple[ir.Value, bool], Linear] = {}
    for position, node in enumerate(nodes):
        path = weight_path(node.inputs[1]) if node.op_type in PRODUCTS else []
        if (
            not path
            or _ADAPTER.search(str(path[-1].name))
            or weight_path(node.inputs[0])
            or node.attributes.get_int("transA")
        ):
            continue
        weight, y = (typed[x.graph].get(x.name) for x in (path[0], node.outputs[0]))  # type: ignore[index]
        sizes = _sizes(node, weight)
        if sizes is None or len(sizes) != 2 or y is None or not y.dtype or not y.dtype.is_floating_point():
            continue
        key = path[-1], is_transposed(node)
        layer = found.get(key) or Linear(
            unique(str(key[0].name)), (), (), sizes[0], sizes[1], y.dtype, key[0] in tables
        )
        found[key] = layer._replace(node_names=(*layer.node_names, node.name), nodes=(*layer.nodes, position))
    return list(found.values())


def _adapted(graph: ir.Graph) -> list[str]:
    """The weights beside which an earlier tuning has left adapters."""
    return [_ADAPTER.sub("", name) for name in graph.initializers if _ADAPTER.search(name)]


def _sizes(node: ir.Node, weight: ir.Value | None) -> Sequence[int] | None:
    if "K" in node.attributes:
        sizes = node.attributes["K"].value, node.attributes["N"].value
        return sizes if node.attributes.get_int("transB", 1) else sizes[::-1]
    shape = fixed_shape(weight)
    return shape and (shape[::-1] if node.attributes.get_int("transB") else shape)


def is_transposed(node: ir.Node) -> bool:
    """Whether the weight is stored as [outputs, inputs]."""
    makers = (x.producer() for x in weight_path(node.inputs[1]))
    transposes = sum(each is not None and each.op_type == "Transpose" for each in makers)
    return bool((transposes + (node.attributes.get_int("transB", int("K" in node.attributes)) or 0)) % 2)


def unadaptable(model: ir.Model) -> Iterator[ir.Node]:
    for node in nodes_of(model.graph):
        weights = (
            ir.convenience.get_const_tensor(path[-1]) for path in map(weight_path, node.inputs) if path
        )
        if node.op_type in UNADAPTABLE and any(x is not None and len(x.shape) > 1 for x in weights):
            yield node


def insert_adapters(graph: ir.Graph, lora: Lora) -> None:
    """They start as zeros, and compute in float32."""
    nodes, names = nodes_of(graph), Names(graph)
    for layer in lora.layers:
        down = up = None
        for node in (nodes[position] for position in layer.nodes):
            assert isinstance(node.graph, ir.Graph)
            [y], x = node.outputs, node.inputs[0]
            node.append(total := ir.Node("", "Add", [None, None], name=names.node(f"{node.name}/lora_Add")))
            g = Inserter(total, names, f"{node.name}/lora", home=graph)
            if down is None or up is None:
                down, up = (g.constant(np.zeros(s, np.float32), n) for n, s in lora.shapes_of(layer).items())
            narrow = g("MatMul", x if layer.dtype == _FLOAT else g("Cast", x, to=int(_FLOAT)), down)
            update = g("MatMul", g("Mul", narrow, np.float32(lora.alpha / lora.rank)), up)
            [result], name = total.outputs, y.name
            y.replace_all_uses_with(result, replace_graph_outputs=True)
            y.name, result.name, result.type, result.shape = (
                names.value(f"{name}/base"),
                name,
                y.type,
                y.shape,
            )
            total.replace_input_with(0, y)
            total.replace_input_with(
                1, update if layer.dtype == _FLOAT else g("Cast", update, to=int(layer.dtype))
            )
