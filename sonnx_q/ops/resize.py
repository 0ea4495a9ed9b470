"""Resize and Upsample. Each axis is resampled on its own, as a weighted sum of a few neighbours."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32, Array, is_integer, limits
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.nodes import constant_of
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.registry import Gradients, expansion, operator

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def linear_weight(distance: Array) -> Array:
    return np.maximum(1 - np.abs(distance), 0)


def cubic_weight(distance: Array, a: float = -0.75) -> Array:
    """Keys's convolution kernel."""
    d = np.abs(distance)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (d < 2) * a * (((d - 5) * d + 8) * d - 4))


@dataclass(frozen=True)
class _Axis:
    index: int
    before: int
    after: int
    scale: Fraction | np.float32
    region: Sequence[float]

    def _unscaled(self, at: Array) -> Array:
        """A ratio of sizes is kept exact, and a given scale is float32: either way, ties stay ties."""
        if isinstance(self.scale, Fraction):
            return at * self.scale.denominator / self.scale.numerator
        return (at.astype(FLOAT32) / self.scale).astype(np.float64)

    def sources(self, mode: str) -> Array:
        """Where each output position lies in the input."""
        at, (start, end) = np.arange(self.after, dtype=np.float64), self.region
        last = self.before - 1
        centred = self._unscaled(at + 0.5) - 0.5
        across = at * last / (self.after - 1) if self.after > 1 else np.zeros(self.after)
        cropped = start * last + (end - start) * across if self.after > 1 else at + (start + end) * last / 2
        modes = {
            "half_pixel": centred,
            "half_pixel_symmetric": self._unscaled(at + (1 - self.after) / 2) + last / 2,
            "pytorch_half_pixel": centred * (self.after > 1),
            "tf_half_pixel_for_nn": centred + 0.5,
            "asymmetric": self._unscaled(at),
            "align_corners": across,
            "tf_crop_and_resize": cropped,
        }
        return choice("coordinate_transformation_mode", mode, modes)


def _axes(
    shape: Sequence[int],
    roi: Array | None,
    scales: Array | None,
    sizes: Array | None,
    axes: Sequence[int] | None,
    policy: str,
) -> list[_Axis]:
    chosen = [range(len(shape))[axis] for axis in axes] if axes else range(len(shape))
    before = [shape[axis] for axis in chosen]
    given = [x for x in (scales, sizes) if x is not None and x.size]
    if len(given) != 1 or given[0].shape != (len(chosen),) or not (given[0] >= 0).all():
        raise InputError(
            f"expected either {len(chosen)} scales or {len(chosen)} sizes, none of them negative"
        )
    ratios: Sequence[Fraction | np.float32]
    if given[0] is scales:
        ratios = list(given[0].astype(FLOAT32))
        after = [math.floor(ratio * n) for ratio, n in zip(ratios, before, strict=True)]
    else:
        after = given[0].tolist()
        ratios = [Fraction(m, n) if n else Fraction(1) for m, n in zip(after, before, strict=True)]
        pick = choice(
            "keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max}
        )
        if pick is not None:
            ratios = [pick(ratios)] * len(before)
            after = [math.floor(ratios[0] * n + 0.5) for n in before]
    regions = [(0, 1)] * len(before) if roi is None else roi.reshape(2, -1).T.tolist()
    return [_Axis(*axis) for axis in zip(chosen, before, after, ratios, regions, strict=True)]


@dataclass(frozen=True)
class _Taps:
    """Along `axis`, output `i` is the sum over `t` of `weights[t, i] * x[indices[t, i]]`."""

    axis: _Axis
    indices: Array
    weights: Array
    outside: Array


def _taps(
    shape: Sequence[int], roi: Array | None, scales: Array | None, sizes: Array | None, **options: Any
) -> list[_Taps]:
    mode, transformation = options["mode"], options["coordinate_transformation_mode"]
    reach = choice("mode", mode, {"nearest": 0, "linear": 1, "cubic": 2})
    crops = transformation == "tf_crop_and_resize"
    taps = []
    for axis in _axes(
        shape, roi if crops else None, scales, sizes, options["axes"], options["keep_aspect_ratio_policy"]
    ):
        if axis.scale == 1 and axis.before == axis.after and tuple(axis.region) == (0, 1):
            continue
        at = axis.sources(transformation) if axis.after else np.empty(0)
        if mode == "nearest":
            indices = choice("nearest_mode", options["nearest_mode"], _ROUNDINGS)(at)[None]
            weights = np.ones_like(indices)
        else:
            squeeze = min(float(axis.scale), 1) if options["antialias"] and axis.after else 1
            radius = math.ceil(reach / squeeze)
            indices = np.floor(at) + np.arange(1 - radius, radius + 1)[:, None]
            distance = (indices - at) * squeeze
            weights = (
                linear_weight(distance) if reach == 1 else cubic_weight(distance, options["cubic_coeff_a"])
            )
            if options["exclude_outside"]:
                weights *= (indices >= 0) & (indices < axis.before)
            weights /= weights.sum(0)
        outside = crops & ((at < 0) | (at > axis.before - 1))
        taps.append(_Taps(axis, indices.clip(0, axis.before - 1).astype(np.intp), weights, outside))
    return taps


def _along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape(-1, *[1] * (rank - axis - 1))


@operator("Resize", widen=True)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    all_taps = _taps(
        x.shape,
        roi,
        scales,
        sizes,
        antialias=antialias,
        axes=axes,
        coordinate_transformation_mode=coordinate_transformation_mode,
        cubic_coeff_a=cubic_coeff_a,
        exclude_outside=exclude_outside,
        keep_aspect_ratio_policy=keep_aspect_ratio_policy,
        mode=mode,
        nearest_mode=nearest_mode,
    )
    rounds = mode != "nearest" and is_integer(x.dtype)
    y = x.astype(np.float64) if rounds else x
    for taps in all_taps:
        axis, source = taps.axis.index, y
        y = source.take(taps.indices[0], axis)
        if mode != "nearest":
            weights = taps.weights.astype(y.dtype)
            y *= _along(weights[0], axis, y.ndim)
            for indices, weight in zip(taps.indices[1:], weights[1:], strict=True):
                y += source.take(indices, axis) * _along(weight, axis, y.ndim)
    for taps in all_taps:
        np.moveaxis(y, taps.axis.index, 0)[taps.outside] = extrapolation_value
    return np.rint(y).clip(*limits(x.dtype)).astype(x.dtype) if rounds else y


@resize.shapes
def _(node: ir.Node) -> None:
    """ONNX's inference scales in float64, where 10 * 0.7 is 6. In PyTorch and ONNX Runtime it is 7."""
    x, _, scales, *_ = *node.inputs, None, None
    before, after, known = sizes_of(x), node.outputs[0].shape, constant_of(scales)
    if before is None or after is None or known is None or not known.size:
        return
    sizes = list(after)
    for axis, scale in zip(node.attributes.get_ints("axes") or range(len(before)), known, strict=True):
        if isinstance(size := before[axis], int):
            sizes[axis] = math.floor(scale * size)
    node.outputs[0].shape = ir.Shape(sizes)


@resize.gradient
def _(
    dy: Array,
    y: Array,
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    **options: Any,
) -> Gradients:
    for taps in _taps(x.shape, roi, scales, sizes, **options):
        matrix = np.zeros((taps.axis.after, taps.axis.before), dy.dtype)
        np.add.at(matrix, (np.arange(taps.axis.after), taps.indices), taps.weights * ~taps.outside)
        dy = np.moveaxis(np.moveaxis(dy, taps.axis.index, -1) @ matrix, -1, taps.axis.index)
    return [dy]


@resize.upgrade(before=13)
def _(g: Builder, *inputs: Value | None, **attributes: Any) -> Value:
    """An input could not be left out, so an empty one stood in for it."""
    return g("Resize", inputs[0], *(None if sizes_of(x) == (0,) else x for x in inputs[1:]), **attributes)


@resize.upgrade(before=11)
def _(g: Builder, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    """The nearest pixel was found by rounding down along axes that grow, and up along axes that shrink."""
    options: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    known = constant_of(scales)
    if mode != "nearest" or (known is not None and (known >= 1).all()):
        return g("Resize", x, None, scales, nearest_mode="floor", **options)
    shrunk = g("Resize", x, None, g("Min", scales, np.float32(1)), nearest_mode="ceil", **options)
    return g("Resize", shrunk, None, g("Max", scales, np.float32(1)), nearest_mode="floor", **options)


@expansion("Upsample")
def upsample(g: Builder, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    return g(
        "Resize",
        x,
        None,
        scales,
        mode="linear" if mode == "bilinear" else mode,
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    )


@upsample.upgrade(before=9)
def _(g: Builder, x: Value, *, scales: Sequence[float], mode: str = "nearest") -> Value:
    return g("Upsample", x, np.array(scales, FLOAT32), mode=mode)
