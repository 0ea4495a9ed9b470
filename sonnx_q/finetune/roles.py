"""Which constants of an imported graph are weights that training may change."""

from collections.abc import Collection

import onnx_ir as ir

from sonnx_q.finetune.grids import MOVES, Grid, grid_of, scales_of_sums
from sonnx_q.formats.dtypes import is_float
from sonnx_q.graph.nodes import dtype_of, nodes_of, reads_of
from sonnx_q.graph.shapes import sizes_of

PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")

_DATA_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "Clip", "Dropout", "Pad", "Pow", "Resize"), (0,)),
    **dict.fromkeys(("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss", "RotaryEmbedding"), (0,)),
    **dict.fromkeys(("Shape", "Size", "Range", "OneHot", "NonMaxSuppression", "ArgMax", "ArgMin"), ()),
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"), ()),
    "QLinearGlobalAveragePool": (0,),
    "QLinearMatMul": (0, 3),
    "QLinearConv": (0, 3, 8),
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (0, 1)),
    "BatchNormalization": (0, 1, 2),
}
"""Which of an operator's inputs are data. The rest are settings, scales or statistics."""


class ValueRoles:
    """Sorts the values of a normalized graph. `initializers` names those that the file itself stores."""

    def __init__(self, graph: ir.Graph, initializers: Collection[str]) -> None:
        self._initializers, self._stored = initializers, list(graph.initializers.values())
        self._data = set(graph.outputs)
        for node in reversed(graph):
            positions = _DATA_INPUTS.get(node.op_type)
            data = [x for i, x in enumerate(node.inputs) if x is not None and i in (positions or ())]
            if not self._data.isdisjoint(node.outputs):
                self._data.update(reads_of(node) if positions is None else data)
        self.fixed = set(graph.initializers.values())
        """What depends on no input."""
        self._rounded: set[ir.Value] = set()
        for node in graph:
            if self.fixed.issuperset(reads := reads_of(node)):
                self.fixed.update(node.outputs)
                if node.op_type == "DequantizeLinear" or not self._rounded.isdisjoint(reads):
                    self._rounded.update(node.outputs)
        self._settings = self._settings_in(graph)

    def _settings_in(self, graph: ir.Graph) -> set[ir.Value]:
        """Scales, zero points and running statistics, of subgraphs too, and what they are cut from."""
        waiting: list[ir.Value | None] = []
        for node in nodes_of(graph):
            waiting += scales_of_sums(node, self.fixed)
            positions = _DATA_INPUTS.get(node.op_type)
            if positions and (node.op_type == "BatchNormalization" or "Linear" in node.op_type):
                waiting += (x for i, x in enumerate(node.inputs) if i not in positions)
        found: set[ir.Value] = set()
        while waiting:
            if (value := waiting.pop()) is not None and value not in found:
                found.add(value)
                if (producer := value.producer()) is not None and producer.op_type in (*MOVES, "Cast"):
                    waiting.append(producer.inputs[0])
        return found

    def _is_stored_data(self, value: ir.Value | None) -> bool:
        """A number without axes is part of the formula, like an epsilon."""
        if value is None or value.const_value is None or not len(value.const_value.shape):
            return False
        return value in self._data and value not in self._settings

    def is_float_weight(self, value: ir.Value) -> bool:
        """Most exporters keep weights as initializers, and a few as Constant nodes in front of a layer."""
        dtype = dtype_of(value)
        if not self._is_stored_data(value) or dtype is None or not is_float(dtype) or dtype.itemsize < 2:
            return False
        layers = (*PRODUCTS, "BatchNormalization", "LayerNormalization")
        return value.name in self._initializers or any(use.node.op_type in layers for use in value.uses())

    def grids(self) -> dict[ir.Value, Grid]:
        """Of each stored narrow weight."""
        found = ((x, grid_of(x, self.fixed)) for x in self._stored if self._is_stored_data(x))
        return {x: grid for x, grid in found if grid is not None}

    def is_float(self, value: ir.Value | None) -> bool:
        """Whether a value is computed from stored floats alone, and so may yet be quantized."""
        dtype = dtype_of(value)
        return value in self.fixed and value not in self._rounded and dtype is not None and is_float(dtype)

    def is_float_product(self, node: ir.Node) -> bool:
        """Whether a node multiplies an activation by a matrix or filters that are not quantized yet."""
        if node.op_type not in PRODUCTS:
            return False
        x, w = node.inputs[:2]
        sizes = sizes_of(w)
        return x not in self.fixed and self.is_float(w) and (sizes is None or len(sizes) > 1)
