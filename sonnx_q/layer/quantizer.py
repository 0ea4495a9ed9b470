"""Fake quantization: round a product's operands as the exported file will, and train straight through."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np

from sonnx_q.eager.tape import Mode
from sonnx_q.eager.tensor import Tensor, as_tensor, call
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32, Array, is_float, limits
from sonnx_q.formats.table import number_format
from sonnx_q.graph.dynamic_blocks import block_absmax, block_codes, block_scales
from sonnx_q.layer.base import Layer
from sonnx_q.ops.contrib.fake_quantize import DOMAIN
from sonnx_q.ops.traits import WeightAxes

_WEIGHT_OF_A_BATCH = 0.05

V = TypeVar("V")
Operands: TypeAlias = tuple[Tensor, Tensor, Tensor | None]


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

    def forward(self, x: Tensor, w: Tensor, b: Tensor | None, axes: WeightAxes) -> Operands:
        rounded = self.rounded_weight(w, axes)
        if self.row is None:
            return x, rounded, b
        if self.is_observing:
            self.observe(x.data)
        wide = as_tensor(x, FLOAT32)
        axis = axes.k_in_x % x.ndim()
        parameters = self.scale, None if self.has_blocks else self.zero_point
        y = self.rounded_input(call, wide, *parameters, axis, x.shape[axis], x.ndim(), Tensor.detach)
        return as_tensor(y, x.data.dtype), rounded, b if b is None else self.rounded_bias(b, w, axes)

    def rounded_weight(self, w: Tensor, axes: WeightAxes) -> Tensor:
        layout = {"input_axis": axes.k_in_w % w.ndim(), "output_axis": axes.outputs_in_w % w.ndim()}
        return call("FakeQuantize", w, domain=DOMAIN, format=self.weights, **layout)

    def rounded_bias(self, b: Tensor, w: Tensor, axes: WeightAxes) -> Tensor:
        if self.row is None or self.weights != self.row.name or not self.row.has_integer_kernels:
            return b
        return call(
            "FakeQuantizeBias", b, w, self.scale, domain=DOMAIN, output_axis=axes.outputs_in_w % w.ndim()
        )

    def rounded_input(
        self,
        g: Callable[..., V],
        x: V,
        scale: V,
        zero_point: V | None,
        axis: int,
        k: int,
        rank: int | None,
        detach: Callable[[V], V] = lambda x: x,
    ) -> V:
        """Of a float32 `x` that has K entries along `axis`. `g` applies operators, or makes nodes."""
        assert self.row is not None
        if not self.has_blocks:
            return g("DequantizeLinear", g("QuantizeLinear", x, scale, zero_point), scale, zero_point)
        size = self.row.block_size
        _, scales = block_scales(g, self.row, block_absmax(g, detach(x), axis, size, k, rank), scale)
        codes = block_codes(g, self.row, x, scales, axis, size)
        return g("DequantizeLinear", codes, scales, axis=axis, block_size=size)

    @property
    def has_range(self) -> bool:
        return self.row is not None and bool(self.range.data.any())

    @property
    def is_observing(self) -> bool:
        return self.row is not None and (Mode.training or not (Mode.tracing or self.has_range))

    def observe(self, x: Array) -> None:
        assert self.row is not None
        seen = np.array([x.min(initial=0), x.max(initial=0)], FLOAT32)
        if not np.isfinite(seen).all():
            raise InputError(f"the values that reach {self.name or 'a quantizer'} are NaN or infinite")
        if self.range.data.any():
            seen = self.range.data + _WEIGHT_OF_A_BATCH * (seen - self.range.data)
        self.set_range(seen)

    def set_range(self, seen: Array) -> None:
        assert self.row is not None
        self.range.copy_from(seen)
        if not seen.any():
            return
        if self.row.uses_lowest_code:  # its steps are too few to spend half on a sign that may never occur
            lowest, highest = limits(self.row.element)
            self.scale.set_value((seen[1] - seen[0]) / (highest - lowest))
            self.zero_point.set_value(int(np.rint(lowest - seen[0] / self.scale.data)))
        else:
            own, over_blocks = self.row.scales_for(np.abs(seen).max(keepdims=True), self.row.top)
            self.scale.copy_from(own.astype(FLOAT32) if over_blocks is None else over_blocks)


class QuantizableLayer(Layer):
    """A layer that multiplies its input by a weight `W` and adds `b`, and so can be quantized."""

    W: Tensor
    b: Tensor | None
    quantizer: Quantizer | None = None

    def operands(self, x: Tensor, axes: WeightAxes) -> Operands:
        """`x`, `W` and `b`, rounded along the product's `axes` if `fake_quantize` has asked for that."""
        return (x, self.W, self.b) if self.quantizer is None else self.quantizer(x, self.W, self.b, axes)

    def _quantization_sites(self) -> list[tuple[list[str | None], Callable[[str, str | None], None]]]:
        return [([self.name], lambda *formats: setattr(self, "quantizer", Quantizer(*formats)))]
