"""Fake quantization: round a product's operands as the exported file will, and train straight through."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from sonnx_q.eager.tape import Mode
from sonnx_q.eager.tensor import Tensor, as_tensor, call
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import E4M3, E8M0, FLOAT32, INT4, is_float, limits, onnx_type
from sonnx_q.formats.table import number_format
from sonnx_q.functional import elementwise, shapes
from sonnx_q.layer.base import Layer
from sonnx_q.ops.contrib.fake_quantize import DOMAIN

_WEIGHT_OF_A_BATCH = 0.05
_SMALLEST_E4M3 = 2.0**-9
_SMALLEST_NORMAL = np.finfo(np.float32).tiny


Operands: TypeAlias = tuple[Tensor, Tensor, Tensor | None]


class Axes(NamedTuple):
    """How a product lays out its activation and its weight."""

    summed_in_x: int
    summed_in_w: int
    outputs_in_w: int


MATMUL, CONV, CONV_TRANSPOSE = Axes(-1, -2, -1), Axes(1, 1, 0), Axes(1, 0, 1)


def gemm_axes(transA: int, transB: int) -> Axes:
    return Axes(int(not transA), int(bool(transB)), int(not transB))


class Quantizer(Layer):
    """Weights take their scales from their present values, and activations from a running range.

    Activations pass through ordinary QuantizeLinear and DequantizeLinear, which are exported as recorded.
    """

    _state_names = ("range", "scale", "zero_point")

    def __init__(self, weights: str, activations: str | None) -> None:
        self.weights = weights
        self.row = None if activations is None else number_format(activations)
        if self.row is not None:
            self.has_blocks = bool(self.row.block_size) and is_float(self.row.element)
            self.range = Tensor((2,), requires_grad=False)
            self.scale = Tensor(requires_grad=False).set_value(1)
            if not self.has_blocks:
                self.zero_point = Tensor(dtype=self.row.element, requires_grad=False)

    def forward(self, x: Tensor, w: Tensor, b: Tensor | None, axes: Axes) -> Operands:
        layout = {"input_axis": axes.summed_in_w % w.ndim(), "output_axis": axes.outputs_in_w % w.ndim()}
        narrow = call("FakeQuantize", w, domain=DOMAIN, format=self.weights, **layout)
        if self.row is None:
            return x, narrow, b
        wide = as_tensor(x, FLOAT32)
        if Mode.training or not (Mode.tracing or self.range.data.any()):
            self._observe(wide)
        if self.has_blocks:
            rounded = self._rounded_in_blocks(wide, axes.summed_in_x % x.ndim())
        else:
            codes = call("QuantizeLinear", wide, self.scale, self.zero_point)
            rounded = call("DequantizeLinear", codes, self.scale, self.zero_point)
        if b is not None and self.weights == self.row.name == "int8":
            b = call("FakeQuantizeBias", b, w, self.scale, domain=DOMAIN, output_axis=layout["output_axis"])
        return as_tensor(rounded, x.data.dtype), narrow, b

    def _observe(self, x: Tensor) -> None:
        assert self.row is not None
        seen = np.array([x.data.min(initial=0), x.data.max(initial=0)])
        if not np.isfinite(seen).all():
            raise InputError(f"the values that reach {self.name or 'a quantizer'} are NaN or infinite")
        if self.range.data.any():
            seen = self.range.data + _WEIGHT_OF_A_BATCH * (seen - self.range.data)
        self.range.copy_from(seen)
        if not seen.any():
            return
        if self.row.element == INT4:  # sixteen steps are too few to spend half on a sign that may never occur
            lowest, highest = limits(INT4)
            self.scale.set_value((seen[1] - seen[0]) / (highest - lowest))
            self.zero_point.set_value(int(np.rint(lowest - seen[0] / self.scale.data)))
        else:
            own, over_blocks = self.row.scales_for(np.abs(seen).max(keepdims=True), self.row.top)
            self.scale.copy_from(own.astype(FLOAT32) if over_blocks is None else over_blocks)

    def _rounded_in_blocks(self, x: Tensor, axis: int) -> Tensor:
        """Block scales are computed anew in each run, by the rules of the format's row."""
        assert self.row is not None
        size, top = self.row.block_size, self.row.top
        absmax = _block_absmax(x.detach(), axis, size)
        if self.row.scales_for(np.ones(1, FLOAT32), top)[0].dtype == E8M0:
            power = call("Cast", elementwise.max(absmax / top, _SMALLEST_NORMAL), to=int(onnx_type(E8M0)))
            scales = power.as_type(FLOAT32)
        else:
            least = elementwise.max(absmax / top, self.scale * _SMALLEST_E4M3)
            narrow = call("QuantizeLinear", least, self.scale, np.zeros((), E4M3))
            scales = call("DequantizeLinear", narrow, self.scale)
        element = int(onnx_type(self.row.element))
        codes = call("QuantizeLinear", x, scales, axis=axis, block_size=size, output_dtype=element)
        return call("DequantizeLinear", codes, scales, axis=axis, block_size=size)


def _block_absmax(x: Tensor, axis: int, size: int) -> Tensor:
    """The largest magnitude of each block along an axis. The other axes may be dynamic."""
    others = [a for a in range(x.ndim()) if a != axis]
    is_last, length = axis == len(others), x.shape[axis]
    rows = abs(x) if is_last else abs(x).transpose([*others, axis])
    if length % size:
        rows = call("Pad", rows, [0, -length % size], None, [-1])
    absmax = shapes.reduce_max(rows.reshape([0] * len(others) + [-(-length // size), size]), -1, keepdims=0)
    return absmax if is_last else absmax.transpose(np.argsort([*others, axis]).tolist())


class QuantizableLayer(Layer):
    """A layer that multiplies its input by a weight `W` and adds `b`, and so can be quantized."""

    W: Tensor
    b: Tensor | None
    quantizer: Quantizer | None = None

    def operands(self, x: Tensor, axes: Axes) -> Operands:
        """`x`, `W` and `b`, rounded if `fake_quantize` has asked for that."""
        return (x, self.W, self.b) if self.quantizer is None else self.quantizer(x, self.W, self.b, axes)

    def _quantization_sites(self) -> list[tuple[list[str | None], Callable[[str, str | None], None]]]:
        return [([self.name], lambda *formats: setattr(self, "quantizer", Quantizer(*formats)))]
