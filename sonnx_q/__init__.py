"""A two-way bridge between a SINGA-style training framework and ONNX, made for quantized models."""

from sonnx_q import (
    autocast,
    autograd,
    device,
    layer,
    model,
    opt,
    pack,
    quantization,
    singa_wrap,
    sonnx,
    tensor,
)
from sonnx_q.errors import InputError, InvalidModelError, SonnxError, UnsupportedError
from sonnx_q.quantization.ptq.api import quantize
from sonnx_q.report.comparison import compare
from sonnx_q.sonnx.backend import prepare, run_model, run_node, supports_device
from sonnx_q.sonnx.frontend import to_onnx

__all__ = [
    "InputError",
    "InvalidModelError",
    "SonnxError",
    "UnsupportedError",
    "autocast",
    "autograd",
    "compare",
    "device",
    "layer",
    "model",
    "opt",
    "pack",
    "prepare",
    "quantization",
    "quantize",
    "run_model",
    "run_node",
    "singa_wrap",
    "sonnx",
    "supports_device",
    "tensor",
    "to_onnx",
]
