"""Fourier transforms and the mel filter bank. The window functions run through their schemas' bodies."""

from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array, DType, numpy_type
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.registry import Gradients, operator
from sonnx_q.ops.slicing import sum_by_index


def _from_pairs(x: Array) -> Array:
    if x.shape[-1] not in (1, 2):
        raise InputError(f"the last axis has size {x.shape[-1]}; expected 1 (real) or 2 (complex)")
    paired = np.result_type(x.dtype, np.complex64)
    return (x if x.shape[-1] == 1 else np.ascontiguousarray(x).view(paired))[..., 0]


def _to_pairs(y: Array, dtype: DType) -> Array:
    return np.stack([y.real, y.imag] if np.iscomplexobj(y) else [y], -1).astype(dtype)


@operator("DFT", widen=True)
def dft(
    x: Array, length: Array | None = None, axis: Array | None = None, *, inverse: int = 0, onesided: int = 0
) -> Array:
    along = range(x.ndim)[-2 if axis is None else axis.item()]
    transform: Any = ((np.fft.fft, np.fft.rfft), (np.fft.ifft, np.fft.irfft))[bool(inverse)][bool(onesided)]
    return _to_pairs(transform(_from_pairs(x), None if length is None else length.item(), along), x.dtype)


@dft.gradient
def _(
    dy: Array,
    y: Array,
    x: Array,
    length: Array | None = None,
    axis: Array | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Gradients:
    along = range(x.ndim)[-2 if axis is None else axis.item()]
    size = y.shape[along] if inverse else x.shape[along] if length is None else length.item()
    back = np.moveaxis(_from_pairs(dy), along, -1)
    if not inverse:
        back = np.fft.ifft(back, size, norm="forward")
    elif onesided:
        back = np.fft.rfft(back, norm="forward")
        back[..., 1 : (size + 1) // 2] *= 2  # these stood for their mirror images too
    else:
        back = np.fft.fft(back, norm="forward")
    dx = np.zeros_like(back, shape=(*back.shape[:-1], x.shape[along]))
    dx[..., : back.shape[-1]] = back[..., : x.shape[along]]
    return [_to_pairs(np.moveaxis(dx, -1, along), dy.dtype)[..., : x.shape[-1]]]


@dft.upgrade(before=20)
def _(g: Builder, x: Value, length: Value | None = None, *, axis: int = 1, **attributes: Any) -> Value:
    return g("DFT", x, length, np.int64(axis), **attributes)


def _frames(x: Array, step: Array, window: Array | None, length: Array | None) -> Array:
    """The positions in the signal, by frame."""
    size = length.item() if length is not None else x.shape[1] if window is None else len(window)
    if step.item() <= 0:
        raise InputError(f"frame_step is {step.item()}; expected a positive number")
    return np.lib.stride_tricks.sliding_window_view(np.arange(x.shape[1]), size)[:: step.item()]


def _signal(x: Array) -> Array:
    return _from_pairs(x) if x.ndim == 3 else x  # PyTorch leaves the last axis out


@operator("STFT", widen=True)
def stft(
    x: Array, step: Array, window: Array | None = None, length: Array | None = None, *, onesided: int = 1
) -> Array:
    frames = _signal(x)[:, _frames(x, step, window, length)]
    if window is not None:
        frames = frames * window
    return _to_pairs(np.fft.fft(frames)[..., : frames.shape[-1] // 2 + 1 if onesided else None], x.dtype)


@stft.gradient
def _(
    dy: Array,
    y: Array,
    x: Array,
    step: Array,
    window: Array | None = None,
    length: Array | None = None,
    *,
    onesided: int,
) -> Gradients:
    positions = _frames(x, step, window, length)
    dframes = np.fft.ifft(_from_pairs(dy), positions.shape[1], norm="forward")
    parts = (dframes if window is None else dframes * window).reshape(len(x), positions.size)
    dx = _to_pairs(sum_by_index(parts, positions.reshape(-1), x.shape[1], 1), dy.dtype)
    return [
        dx[..., : x.shape[2]] if x.ndim == 3 else dx[..., 0],
        None,
        lambda: (dframes * _signal(x)[:, positions].conj()).real.sum((0, 1)).astype(dy.dtype),
    ]


@stft.types
def _(x: DType | None, *others: DType | None, onesided: int) -> list[DType | None]:
    return [x]  # the schema refuses a signal of rank 2


@stft.shapes
def _(node: ir.Node) -> None:
    node.outputs[0].shape = ir.Shape([None, None, None, 2])


@operator("MelWeightMatrix")
def mel_weight_matrix(
    bands: Array, length: Array, rate: Array, lowest: Array, highest: Array, *, output_datatype: int = 1
) -> Array:
    count, size = bands.item(), length.item()
    low, high = (2595 * np.log10(1 + float(hertz.item()) / 700) for hertz in (lowest, highest))
    mels = low + np.arange(count + 2) * (high - low) / (count + 2)
    edges = (size + 1) * 700 * (10 ** (mels / 2595) - 1) // rate.item()
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(size // 2 + 1)[:, None]
    slopes = np.where(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    return np.where(bins == centre, 1, slopes.clip(0)).astype(numpy_type(output_datatype))
