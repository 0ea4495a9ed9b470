"""Pools, and the window that they share with convolutions."""

from typing import Any

import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, NoKernel, lowering
from sonnx_q.compiler.rules.types import BYTES
from sonnx_q.compiler.step import Step
from sonnx_q.formats.dtypes import FLOATS
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.kernels.windows import Window, pool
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


@lowering("MaxPool", "AveragePool")
def _pool(analysis: Lowering, node: ir.Node) -> Step | None:
    [x], attrs, average = operands(node, 1), attributes(node), node.op_type == "AveragePool"
    window = window_of(node, tuple(attrs["kernel_shape"]))
    if window is None or dtype_of(x) not in (FLOATS if average else FLOATS | BYTES):
        return None
    if any(map(analysis.is_read, node.outputs[1:])):
        raise NoKernel("its indices are read")
    return Step(pool(window, average, bool(attrs.get("count_include_pad"))), [x], node.outputs[:1])
