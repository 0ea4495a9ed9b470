"""Which constants of an imported graph are weights that training may change."""

from collections.abc import Collection, Container

import onnx_ir as ir

from sonnx_q.finetune.codes import quantized_weight, scales_of_sums
from sonnx_q.finetune.fixed import formula_constants
from sonnx_q.formats.dtypes import is_float
from sonnx_q.graph.nodes import ancestors, dtype_of, nodes_of, subgraphs_of
from sonnx_q.graph.quantized import QuantizedTensor
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.graph.weights import VIEW_OF
from sonnx_q.ops.registry import moves, weight_axes
from sonnx_q.passes.constants import Constants

SETTING = "a scale or a running statistic"
UNREACHABLE_CODES = "codes that are not read with stored scales of their own, so no float can stand for them"
_TIED = "as a table, it keeps the file's codes; as the output layer, it trains"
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
_HAVE_SETTINGS = (
    "BatchNormalization",
    "QuantizeLinear",
    "DequantizeLinear",
    "QLinearConv",
    "QLinearMatMul",
    "QLinearGlobalAveragePool",
)
"""Operators whose other inputs must not train even where something else reads them as data."""


class ValueRoles:
    """Sorts the values of a normalized graph.

    `stored` are those that the file itself holds, `initializers` names those that are no Constant nodes, and
    `rotary` those that its rotary operators read.
    """

    def __init__(
        self,
        graph: ir.Graph,
        initializers: Collection[str],
        stored: Collection[ir.Value],
        rotary: Collection[str | None],
    ) -> None:
        self._initializers, self._stored, self._own = initializers, list(graph.initializers.values()), stored
        self.constants = Constants()
        self._data = set(graph.outputs)
        self._follow_data(graph)
        tables = (x for x in self._stored if x.name in rotary)
        self._reasons = formula_constants(graph, self.constants) | dict.fromkeys(tables, "a rotary table")
        self._reasons |= dict.fromkeys(self._settings_in(graph), SETTING)
        weights = (x for x in stored if any(weight_axes(node) for node in x.consumers()))
        self._has_constant_weights = any(x.name not in initializers for x in weights)

    def _follow_data(self, graph: ir.Graph) -> None:
        for node in reversed(graph):
            if self._data.isdisjoint(node.outputs):
                continue
            positions = _DATA_INPUTS.get(node.op_type, range(len(node.inputs)))
            self._data.update(x for i, x in enumerate(node.inputs) if x is not None and i in positions)
            for body in subgraphs_of(node):
                self._data.update(body.outputs)
                self._follow_data(body)

    def _settings_in(self, graph: ir.Graph) -> set[ir.Value]:
        """Scales, zero points and running statistics, of subgraphs too, and what they are cut from."""
        waiting: list[ir.Value | None] = []
        for node in nodes_of(graph):
            waiting += scales_of_sums(node, self.constants)
            positions = _DATA_INPUTS.get(node.op_type)
            if positions and node.op_type in _HAVE_SETTINGS:
                waiting += (x for i, x in enumerate(node.inputs) if i not in positions)
        found: set[ir.Value] = set()
        while waiting:
            if (value := waiting.pop()) is not None and value not in found:
                found.add(value)
                if (producer := value.producer()) is not None and (
                    moves(producer) or producer.op_type == "Cast"
                ):
                    waiting.append(producer.inputs[0])
        return found

    def _is_stored_data(self, value: ir.Value | None) -> bool:
        """A number without axes is part of the formula, like an epsilon."""
        if value is None or value.const_value is None or not len(value.const_value.shape):
            return False
        return value in self._data and value not in self._reasons

    def is_float_weight(self, value: ir.Value) -> bool:
        """Most exporters keep weights as initializers, and their formulas' numbers as Constant nodes."""
        dtype = dtype_of(value)
        if not self._is_stored_data(value) or dtype is None or not is_float(dtype) or dtype.itemsize < 2:
            return False
        if value.name in self._initializers or any(map(_is_layer, value.consumers())):
            return True
        return self._has_constant_weights and value in self._own and _size(value) > 1

    def fixed(self, quantized: Container[ir.Value]) -> dict[ir.Value, str]:
        """Why each stored float or code with axes that the outputs depend on is no parameter."""
        found, viewed = {}, {x.meta.get(VIEW_OF) for x in self._stored}
        for x in self._stored:
            dtype, is_own = dtype_of(x), (x in self._own and x not in viewed) or VIEW_OF in x.meta
            if not is_own or dtype is None or x in quantized or self.is_float_weight(x):
                continue
            if x in self._reasons and x.shape:
                found[x] = self._reasons[x]
            elif (
                self._is_stored_data(x)
                and dtype.itemsize == 1
                and dtype.kind != "b"
                and len(x.shape or ()) > 1
            ):
                found[x] = _TIED if quantized_weight(x, self.constants) else UNREACHABLE_CODES
            elif self._is_stored_data(x) and is_float(dtype):
                found[x] = "a Constant node, which this file uses for what is no weight"
        return found

    def quantized_weights(self) -> dict[ir.Value, QuantizedTensor]:
        """By their stored codes."""
        found = ((x, quantized_weight(x, self.constants)) for x in self._stored if self._is_stored_data(x))
        return {x: tensor for x, tensor in found if tensor is not None}

    def is_float(self, value: ir.Value | None) -> bool:
        """Whether a value is computed from stored floats alone, and so may yet be quantized."""
        dtype = dtype_of(value)
        if value is None or dtype is None or not (is_float(dtype) and self.constants.is_constant(value)):
            return False
        return all(node.op_type != "DequantizeLinear" for node in ancestors([value], lambda x: False))

    def has_float_weight(self, node: ir.Node) -> bool:
        """Whether a node multiplies an activation by a matrix or filters that are not quantized yet."""
        if weight_axes(node) is None:
            return False
        x, w = node.inputs[:2]
        dtype, sizes = dtype_of(x), sizes_of(w)
        if dtype is not None and not is_float(dtype):  # a QLinear node has a scale in the weight's place
            return False
        return not self.constants.is_constant(x) and self.is_float(w) and (sizes is None or len(sizes) > 1)


def _size(value: ir.Value) -> int:
    return 0 if value.const_value is None else value.const_value.size


def _is_layer(node: ir.Node) -> bool:
    return weight_axes(node) is not None or node.op_type in ("BatchNormalization", "LayerNormalization")
