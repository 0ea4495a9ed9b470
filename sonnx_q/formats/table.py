"""The number formats, a row each. Training, export and the graph tools all encode through these rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import E2M1, E4M3, E8M0, FLOAT32, INT4, INT8, Array, DType, is_integer, limits
from sonnx_q.formats.linear import dequantize, quantize
from sonnx_q.kernels import rows
from sonnx_q.kernels.dispatch import is_worth_a_kernel


@dataclass(frozen=True)
class Encoded:
    """The operands of DequantizeLinear. With a `tensor_scale`, `scale` is itself dequantized by it first."""

    codes: Array
    scale: Array
    tensor_scale: Array | None
    axis: int
    block_size: int
    zero_point: Array | None = None

    def decode(self) -> Array:
        scale = _float_scale(self.scale, self.tensor_scale)
        return dequantize(self.codes, scale, self.zero_point, axis=self.axis, block_size=self.block_size)


def _float_scale(scale: Array, tensor_scale: Array | None) -> Array:
    return scale.astype(FLOAT32) if tensor_scale is None else dequantize(scale, tensor_scale)


def _or_one(scale: Array) -> Array:
    return np.where(scale == 0, np.float32(1), scale)


# Pickles name these three functions.
def _float_scales(absmax: Array, top: np.float32) -> tuple[Array, None]:
    return _or_one(absmax / top), None


def _two_level_scales(absmax: Array, top: np.float32) -> tuple[Array, Array]:
    """E4M3 block scales under one float32 scale that maps the largest of them to 448."""
    tensor_scale = _or_one(absmax.max(initial=0) / (top * np.float32(448)))
    ratios = np.maximum(_or_one(absmax / (top * tensor_scale)), np.float32(2**-9))
    return quantize(ratios, np.ones((), FLOAT32), None, E4M3), tensor_scale


def _power_of_two_scales(absmax: Array, top: np.float32) -> tuple[Array, None]:
    """The smallest power of two under which nothing saturates."""
    fraction, exponent = np.frexp(absmax / top)
    return np.clip(exponent - (fraction == 0.5) + 127, 0, 254).astype(np.uint8).view(E8M0), None


def absmax_of(x: Array, axis: int | None, block_size: int) -> Array:
    """The largest magnitude of the tensor, of each index along `axis`, or of each block along it."""
    if axis is None:
        return _absmax(x, None)
    if not -x.ndim <= axis < x.ndim:
        raise InputError(f"axis {axis} is out of range for shape {x.shape}")
    axis %= x.ndim
    if not block_size:
        return _absmax(x, tuple(i for i in range(x.ndim) if i != axis))
    if x.shape[axis] % block_size:
        return np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[axis], block_size), axis)
    blocks = x.reshape(*x.shape[:axis], x.shape[axis] // block_size, block_size, *x.shape[axis + 1 :])
    # NumPy is slow along short contiguous runs.
    if is_worth_a_kernel(x.size) and x.dtype == FLOAT32 and x.strides[axis] == x.itemsize and x.ndim < 8:
        return rows.reduce("absmax", [axis + 1], keepdims=False).run(blocks)
    return _absmax(blocks, axis + 1)


def _absmax(x: Array, axes: int | tuple[int, ...] | None) -> Array:
    return np.asarray(np.maximum(np.abs(x.max(axes, initial=0)), np.abs(x.min(axes, initial=0))))


@dataclass(frozen=True)
class NumberFormat:
    """A symmetric format. `block_size` 0 means one scale per tensor or per channel."""

    name: str
    element: DType
    block_size: int
    scales_for: Callable[[Array, np.float32], tuple[Array, Array | None]]
    """From each group's absmax and `top`: the scales as they are stored, and any tensor scale."""
    lowest_opset: int
    scale_dtype: DType | None = None
    """None where scales have the float type of the values."""
    two_level: bool = False
    """Whether one float32 tensor scale multiplies the block scales."""
    writes_zero_point: bool = False
    """Whether weights spell out their zero point of 0, without which runtimes take no integer kernel."""
    uses_lowest_code: bool = False
    """Whether the negative code that has no positive twin is worth having, as one of few."""
    trial_reach: tuple[float, ...] = (1,)
    """For a search among float scales: where the absmax lands, as a share of `top`. The first is plain."""
    trial_steps: tuple[int, ...] = (0,)
    """For a search among 8-bit scales: steps from the plain one to its neighbours."""

    def __setstate__(self, state: dict[str, object]) -> None:
        """A pickled row may lack columns."""
        vars(self).update(vars(FORMATS[str(state["name"])]) | state)

    @property
    def top(self) -> np.float32:
        """The code that a group's largest magnitude maps to."""
        return np.float32(limits(self.element)[1])

    @property
    def has_integer_kernels(self) -> bool:
        """Whether runtimes multiply two operands of this format as integers."""
        return is_integer(self.element) and not self.block_size

    def encode(self, x: Array, axis: int | None, block_size: int | None = None) -> Encoded:
        """Round to nearest. Blocks run along `axis`; without blocks, each index along it has a scale."""
        block_size = self.block_size if block_size is None else block_size
        if block_size < 0 or (block_size and axis is None):
            raise InputError(f"{self.name} needs an axis and a positive block size, not {axis}, {block_size}")
        x = np.asarray(x, FLOAT32)
        absmax = absmax_of(x, axis, block_size)
        if not np.isfinite(absmax).all():
            raise InputError(f"values that are NaN or infinite cannot be encoded as {self.name}")
        scale, tensor_scale = self.scales_for(absmax, self.top)
        axis = axis or 0
        codes = quantize(
            x, _float_scale(scale, tensor_scale), None, self.element, axis=axis, block_size=block_size
        )
        return Encoded(codes, scale, tensor_scale, axis, block_size)


FORMATS = {
    row.name: row
    for row in (
        NumberFormat(
            "int8",
            INT8,
            0,
            _float_scales,
            lowest_opset=13,
            writes_zero_point=True,
            trial_reach=(1, 1.02, 1.05, 1.1, 1.2),
        ),
        NumberFormat("fp8", E4M3, 0, _float_scales, lowest_opset=21, trial_reach=(1, 0.9, 0.8, 0.7, 0.6)),
        NumberFormat(
            "int4",
            INT4,
            32,
            _float_scales,
            lowest_opset=21,
            uses_lowest_code=True,
            trial_reach=(1, 0.92, 0.96, 1.04, 1.08, 1.12, 1.17, 1.23),
        ),
        NumberFormat(
            "nvfp4",
            E2M1,
            16,
            _two_level_scales,
            lowest_opset=23,
            scale_dtype=E4M3,
            two_level=True,
            trial_steps=(0, -2, -1, 1, 2, 3, 4, 5, 6, 7),
        ),
        NumberFormat(
            "mxfp4", E2M1, 32, _power_of_two_scales, lowest_opset=24, scale_dtype=E8M0, trial_steps=(0, -1)
        ),
    )
}
MXFP8 = NumberFormat("mxfp8", E4M3, 32, _power_of_two_scales, lowest_opset=24, scale_dtype=E8M0)
"""Files may use it, but no tool here writes it."""


def number_format(name: str) -> NumberFormat:
    if name not in FORMATS:
        raise InputError(f"unknown number format {name!r}; expected one of {', '.join(FORMATS)}")
    return FORMATS[name]
