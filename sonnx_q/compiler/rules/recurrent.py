"""RNN, GRU, LSTM and DynamicQuantizeLSTM, with constant weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.fingerprint import fingerprint
from sonnx_q.compiler.registry import Lowering, NoKernel, lowering
from sonnx_q.compiler.rules.types import BYTES
from sonnx_q.compiler.rules.weights import as_signed
from sonnx_q.compiler.step import Resources, Step
from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import FLOAT32, FLOATS, Array
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.kernels import gemm, recurrence
from sonnx_q.kernels.kernel import Kernel, Weights
from sonnx_q.ops.cells import parameters_of
from sonnx_q.ops.registry import attributes

_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
_GATES = {"rnn": 1, "gru": 3, "lstm": 4}
_ACTIVATIONS = {"rnn": ("Tanh",), "gru": ("Sigmoid", "Tanh"), "lstm": ("Sigmoid", "Tanh", "Tanh")}


def _activations(kind: str, directions: int, attrs: dict[str, Any]) -> list[tuple[str, float, float]]:
    """Three for each direction. A cell that has fewer repeats its last."""
    each, names = len(_ACTIVATIONS[kind]), attrs["activations"] or _ACTIVATIONS[kind] * directions
    if len(names) not in (each * directions, each * 2):
        raise NoKernel(f"it has {len(names)} activations")
    try:
        named = parameters_of(names, attrs["activation_alpha"], attrs["activation_beta"])
    except InvalidModelError as error:
        raise NoKernel(str(error)) from error
    chosen = (named[d * each + min(i, each - 1)] for d in range(directions) for i in range(3))
    return [(name, values.get("alpha", 0), values.get("beta", 0)) for name, values in chosen]


class _Layer:
    """A node's constants, once their shapes are known to fit each other."""

    def __init__(self, analysis: Lowering, node: ir.Node, kind: str, size_axis: int) -> None:
        self._analysis, self._attrs, self.kind = analysis, attributes(node), kind
        x, w, r, bias, lengths, h, c, peepholes = operands(node, 8)
        self.inputs, self._constants = [x, lengths, h, c], [w, r, bias, peepholes, *node.inputs[8:]]
        if not all(each is None or analysis.is_constant(each) for each in self._constants):
            raise NoKernel("its weights are not constant")
        self.directions = _DIRECTIONS.get(self._attrs["direction"], 0)
        self.w, self.r = analysis.array(w), analysis.array(r)
        if self.w.ndim != 3 or self.r.ndim != 3 or not self.w.size or not self.r.size:
            raise NoKernel("its weights are not a matrix for each direction")
        # From here on they are [direction, input, column].
        self.w, self.r = (np.moveaxis(each, size_axis, 1) for each in (self.w, self.r))
        self.size = self._attrs["hidden_size"] or self.r.shape[1]
        self.columns = _GATES[kind] * self.size
        expected = (self.directions, self.size, self.columns)
        if self.r.shape != expected or self.w.shape[::2] != expected[::2]:
            raise NoKernel("its weights do not fit its directions and size")
        biases = self._floats(bias, 2 * self.columns)
        self.biases = np.zeros((self.directions, 2, self.columns), FLOAT32) if biases is None else biases
        self.biases = self.biases.reshape(self.directions, 2, self.columns)
        self.cell = self._cell(self._floats(peepholes, 3 * self.size))

    def _floats(self, value: ir.Value | None, length: int) -> Array | None:
        if value is None:
            return None
        array = self._analysis.array(value)
        if array.shape != (self.directions, length):
            raise NoKernel("its biases or peepholes do not fit its directions and size")
        return array.astype(FLOAT32).reshape(-1)

    def _cell(self, peepholes: Array | None) -> recurrence.Cell:
        attrs = self._attrs
        if attrs.get("layout", 0) not in (0, 1) or not (attrs["clip"] is None or attrs["clip"] > 0):
            raise NoKernel("its layout or clip is not valid")
        reset_bias = None
        if attrs.get("linear_before_reset"):
            reset_bias = self.biases[:, 1, 2 * self.size :].flatten()
            self.biases[:, 1, 2 * self.size :] = 0
        return recurrence.Cell(
            self.kind,
            attrs["direction"],
            _activations(self.kind, self.directions, attrs),
            attrs.get("layout", 0),
            attrs["clip"],
            attrs.get("input_forget", 0),
            peepholes,
            reset_bias,
        )

    def side_by_side(self, w: Array) -> Array:
        """The input weights of all directions as one matrix."""
        return w.swapaxes(0, 1).reshape(1, 1, w.shape[1], -1)

    def step(
        self,
        node: ir.Node,
        makers: Sequence[Callable[[], Weights]],
        scales: tuple[Array, Array] | None = None,
    ) -> Step:
        key = self.kind, len(makers), *(fingerprint(self._analysis, each) for each in self._constants)

        def kernel(resources: Resources) -> Kernel:
            weights = [resources.packed((*key, i), make) for i, make in enumerate(makers)]
            return recurrence.recurrent(self.cell, weights, self.biases.sum(1).reshape(-1), scales)

        detail = f"{self.kind} {'float32' if scales is None else 'int8'}"
        return Step(kernel, self.inputs, node.outputs, detail=detail)


@lowering("RNN", "GRU", "LSTM")
def _recurrent(analysis: Lowering, node: ir.Node) -> Step | None:
    if dtype_of(node.inputs[0]) not in FLOATS:
        return None
    layer = _Layer(analysis, node, node.op_type.lower(), size_axis=2)
    parts = [layer.side_by_side(layer.w), layer.r[:, None]]
    if layer.kind == "gru" and layer.cell.reset_bias is None:
        parts[1:] = np.split(parts[1], [2 * layer.size], -1)
    return layer.step(node, [partial(_as_floats, part) for part in parts])


def _as_floats(w: Array) -> Weights:
    return gemm.float_weights(w.astype(FLOAT32, copy=False))


def _as_int8(w: Array, zero_points: Array) -> Weights:
    w, zero_points = as_signed(w, zero_points)
    return gemm.int8_weights(w, zero_points if zero_points.any() else None)


@lowering("DynamicQuantizeLSTM", domain="com.microsoft")
def _quantized_lstm(analysis: Lowering, node: ir.Node) -> Step | None:
    x, w, r, bias, _, _, _, peepholes, w_scale, w_zero, r_scale, r_zero = operands(node, 12)
    floats, pairs = [x, w_scale, r_scale, bias or x, peepholes or x], [(w, w_zero), (r, r_zero)]
    if {*map(dtype_of, floats)} != {FLOAT32} or any(
        dtype_of(codes) not in BYTES or dtype_of(zero) not in {dtype_of(codes)} for codes, zero in pairs
    ):
        return None
    layer = _Layer(analysis, node, "lstm", size_axis=1)

    def by_column(value: ir.Value, dtype: type) -> Array:
        array = analysis.array(value)
        if array.shape not in ((layer.directions,), (layer.directions, layer.columns)):
            raise NoKernel("its scales or zero points are neither by direction nor by column")
        wide = np.broadcast_to(array.reshape(layer.directions, -1), (layer.directions, layer.columns))
        return wide.astype(dtype).reshape(-1)

    makers = [
        partial(_as_int8, layer.side_by_side(layer.w), by_column(w_zero, np.int32)),
        partial(_as_int8, layer.r[:, None], by_column(r_zero, np.int32)),
    ]
    return layer.step(node, makers, (by_column(w_scale, np.float32), by_column(r_scale, np.float32)))
