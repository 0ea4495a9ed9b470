"""Resize, GridSample, RoiAlign, the Fourier transforms and noise."""

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, NoKernel, Order, lowering
from sonnx_q.compiler.rules.quantized import dequantized, quantized
from sonnx_q.compiler.rules.types import BYTES, MOVABLE
from sonnx_q.compiler.step import Step
from sonnx_q.formats.dtypes import FLOAT32, FLOATS
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.kernels import signals
from sonnx_q.ops.random import is_process_seeded
from sonnx_q.ops.registry import attributes


def _resampling(node: ir.Node) -> signals.Resampling:
    attrs = attributes(node)
    if attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        raise NoKernel("tf_crop_and_resize has no kernel")
    return signals.Resampling(
        attrs["axes"] or None,
        attrs["mode"],
        attrs["coordinate_transformation_mode"],
        attrs["nearest_mode"],
        attrs["keep_aspect_ratio_policy"],
        attrs["antialias"],
        attrs["exclude_outside"],
        attrs["cubic_coeff_a"],
    )


@lowering("Resize")
def _resize(analysis: Lowering, node: ir.Node) -> Step | None:
    (x, roi, scales, sizes), resampling = operands(node, 4), _resampling(node)
    if dtype_of(x) not in (MOVABLE if resampling.mode == "nearest" else {*FLOATS, *BYTES}):
        return None
    return Step(signals.resize(resampling), [x, scales, sizes, roi], node.outputs)


@lowering("QuantizeLinear", order=Order.FUSION)
def _quantized_resize(analysis: Lowering, node: ir.Node) -> Step | None:
    """Rows are dequantized as they are read and quantized as they are written."""
    outer = quantized(analysis, node.outputs[0])
    if outer is None or (resize := analysis.producer(outer[0], "Resize", readers=1)) is None:
        return None
    (x, roi, scales, sizes), resampling = operands(resize, 4), _resampling(resize)
    x, params = dequantized(analysis, x) or (x, None)
    if resampling.mode == "nearest" and params == outer[1]:
        return None  # the bytes only move
    return Step(signals.resize(resampling, params, outer[1]), [x, scales, sizes, roi], node.outputs)


@lowering("GridSample", "STFT", "DFT")
def _of_floats(analysis: Lowering, node: ir.Node) -> Step | None:
    if dtype_of(node.inputs[0]) not in FLOATS:
        return None
    attrs = attributes(node)
    match node.op_type:
        case "GridSample":
            kernel = signals.grid_sample(attrs["mode"], attrs["padding_mode"], attrs["align_corners"])
        case "STFT":
            kernel = signals.stft(attrs["onesided"])
        case _ if attrs["inverse"]:
            raise NoKernel("the inverse transform has no kernel")
        case _:
            kernel = signals.forward_dft(attrs["onesided"])
    return Step(kernel, node.inputs, node.outputs)


@lowering("RoiAlign")
def _roi_align(analysis: Lowering, node: ir.Node) -> Step | None:
    attrs = attributes(node)
    coordinates = attrs["coordinate_transformation_mode"]
    if attrs["mode"] != "avg" or coordinates not in ("half_pixel", "output_half_pixel"):
        return None
    bins = attrs["output_height"], attrs["output_width"]
    kernel = signals.roi_align(
        bins, attrs["sampling_ratio"], attrs["spatial_scale"], coordinates == "half_pixel"
    )
    return Step(kernel, node.inputs, node.outputs) if dtype_of(node.inputs[0]) in FLOATS else None


@lowering("RandomNormalLike", "RandomUniformLike")
def _noise(analysis: Lowering, node: ir.Node) -> Step | None:
    attrs = attributes(node)
    if attrs["seed"] is not None or is_process_seeded():
        raise NoKernel("a seed names the numbers of NumPy's generator")
    if dtype_of(node.outputs[0]) != FLOAT32:
        return None
    if "Normal" in node.op_type and 0 <= attrs["scale"] < np.inf:
        kernel = signals.normal_like(attrs["mean"], attrs["scale"])
    elif "Uniform" in node.op_type and 0 < attrs["high"] - attrs["low"] < float(np.finfo(FLOAT32).max):
        kernel = signals.uniform_like(attrs["low"], attrs["high"])
    else:
        return None
    return Step(kernel, node.inputs, node.outputs)
