"""Pools, and the window that they share with convolutions."""

from typing import Any

import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, NoKernel, Order, lowering
from sonnx_q.compiler.rules.quantized import QuantParams, dequantized, quantized
from sonnx_q.compiler.rules.types import BYTES
from sonnx_q.compiler.step import Step
from sonnx_q.formats.dtypes import FLOATS
from sonnx_q.graph.edit import is_read
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.kernels.windows import POOL_NEIGHBOUR, Window, pool
from sonnx_q.ops.registry import attributes

_SAME: dict[str, Any] = {"NOTSET": None, "VALID": None, "SAME_UPPER": "upper", "SAME_LOWER": "lower"}


def window_of(node: ir.Node, kernel: tuple[int, ...]) -> Window | None:
    attrs = attributes(node)
    mode, pads = attrs.get("auto_pad", "NOTSET"), attrs.get("pads") or None
    if mode not in _SAME or (mode != "NOTSET" and any(pads or ())):
        return None
    if tuple(attrs.get("kernel_shape") or kernel) != kernel:
        return None
    return Window(
        kernel,
        strides=attrs.get("strides") or None,
        dilations=attrs.get("dilations") or None,
        before=pads and pads[: len(kernel)],
        after=pads and pads[len(kernel) :],
        same=_SAME[mode],
        ceil=bool(attrs.get("ceil_mode")),
    )


def _pool_step(analysis: Lowering, node: ir.Node, y: ir.Value, to_bytes: QuantParams | None) -> Step | None:
    [x], attrs, average = operands(node, 1), attributes(node), node.op_type == "AveragePool"
    window = window_of(node, tuple(attrs["kernel_shape"]))
    if window is None or dtype_of(x) not in (FLOATS if average else FLOATS | BYTES):
        return None
    if any(map(is_read, node.outputs[1:])):
        raise NoKernel("its indices are read")
    x, from_bytes = (dequantized(analysis, x) if average else None) or (x, None)
    kernel = pool(window, average, bool(attrs.get("count_include_pad")), from_bytes, to_bytes)
    return Step(kernel, [x], [y], neighbour=POOL_NEIGHBOUR)


@lowering("MaxPool", "AveragePool")
def _pool(analysis: Lowering, node: ir.Node) -> Step | None:
    return _pool_step(analysis, node, node.outputs[0], None)


@lowering("QuantizeLinear", order=Order.FUSION)
def _average_of_bytes(analysis: Lowering, node: ir.Node) -> Step | None:
    found = quantized(analysis, node.outputs[0])
    average = analysis.producer(found[0], "AveragePool", readers=1) if found else None
    if found is None or average is None or dequantized(analysis, average.inputs[0]) is None:
        return None
    return _pool_step(analysis, average, node.outputs[0], found[1])
