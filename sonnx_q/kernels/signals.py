"""Steps that resample, transform or draw images and signals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sonnx_q.kernels.kernel import Kernel
from sonnx_q.kernels.machine import DType


class Resampling(NamedTuple):
    """Resize's attributes, under shorter names."""

    axes: Sequence[int] | None
    mode: str
    coordinates: str
    rounding: str
    policy: str
    antialias: bool
    exclude_outside: bool
    cubic_a: float


def resize(
    resampling: Resampling,
    dequantize: tuple[DType, np.float32, int] | None = None,
    quantize: tuple[DType, np.float32, int] | None = None,
) -> Kernel:
    """Of x, and the scales or the sizes. Bytes on either side have a type, a scale and a zero point."""
    settings = resampling._asdict()
    if dequantize is not None:
        settings |= {"input_scale": dequantize[1], "input_zero": dequantize[2]}
    if quantize is not None:
        settings |= {"output_type": quantize[0].name, "output_scale": quantize[1], "output_zero": quantize[2]}
    return Kernel("resize", settings)


def grid_sample(mode: str, padding: str, align_corners: bool) -> Kernel:
    return Kernel("grid_sample", {"mode": mode, "padding": padding, "align_corners": align_corners})


def roi_align(bins: tuple[int, int], sampling_ratio: int, spatial_scale: float, half_pixel: bool) -> Kernel:
    """By averages."""
    options = {"sampling_ratio": sampling_ratio, "spatial_scale": spatial_scale, "half_pixel": half_pixel}
    return Kernel("roi_align", {"bins": bins} | options)


def stft(onesided: bool) -> Kernel:
    return Kernel("stft", {"onesided": onesided})


def forward_dft(onesided: bool) -> Kernel:
    return Kernel("dft", {"onesided": onesided})


def normal_like(mean: float, scale: float) -> Kernel:
    """New float32 numbers in every run, in the shape of its operand."""
    return Kernel("random_like", {"normal": True, "offset": mean, "scale": scale})


def uniform_like(low: float, high: float) -> Kernel:
    """The same from `low` to just below `high`."""
    highest = np.nextafter(np.float32(high), np.float32(low))
    return Kernel("random_like", {"offset": low, "scale": high - low, "highest": highest})
