"""Softmax, reductions and pools."""

import onnx_ir as ir

from sonnx_q.compiler.rules.types import BYTES, FLOATS
from sonnx_q.compiler.step import Settings, Step
from sonnx_q.compiler.view import View
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import rank_of
from sonnx_q.ops.registry import attributes

_REDUCTIONS = {"ReduceMean": "mean", "ReduceSum": "sum", "ReduceMax": "max", "ReduceMin": "min"}
_GLOBAL_POOLS = {"GlobalAveragePool": "mean", "GlobalMaxPool": "max"}
_SAME = {"NOTSET": None, "VALID": None, "SAME_UPPER": "upper", "SAME_LOWER": "lower"}


def window_of(node: ir.Node, kernel: tuple[int, ...]) -> Settings | None:
    attrs = attributes(node)
    mode, pads = attrs.get("auto_pad", "NOTSET"), attrs.get("pads") or None
    if mode not in _SAME or (mode != "NOTSET" and any(pads or ())):
        return None
    if tuple(attrs.get("kernel_shape") or kernel) != kernel:
        return None
    return {
        "kernel": kernel,
        "strides": attrs.get("strides") or None,
        "dilations": attrs.get("dilations") or None,
        "before": pads and pads[: len(kernel)],
        "after": pads and pads[len(kernel) :],
        "same": _SAME[mode],
        "ceil": attrs.get("ceil_mode"),
    }


def lower(view: View, node: ir.Node) -> Step | None:
    x, axes = operands(node, 2)
    op_type, dtype, outputs = node.op_type, dtype_of(x), node.outputs[:1]
    if dtype not in FLOATS and not (op_type == "MaxPool" and dtype in BYTES):
        return None
    attrs = attributes(node)
    if op_type == "Softmax":
        return Step("softmax", [x], outputs, attrs)
    if op_type in _GLOBAL_POOLS and (rank_of(x) or 0) > 2:
        return Step("reduce", [x], outputs, {"kind": _GLOBAL_POOLS[op_type], "first_axis": 2})
    if op_type in _REDUCTIONS:
        listed = [] if axes is None else view.integers(axes)
        if listed is None or (not listed and attrs["noop_with_empty_axes"]):
            return None
        settings = {"kind": _REDUCTIONS[op_type], "axes": listed or None, "keepdims": attrs["keepdims"]}
        return Step("reduce", [x], outputs, settings)
    if op_type in ("MaxPool", "AveragePool") and not any(map(view.is_read, node.outputs[1:])):
        window = window_of(node, tuple(attrs["kernel_shape"]))
        kind = {"average": op_type == "AveragePool", "count_padding": attrs.get("count_include_pad")}
        return Step("pool", [x], outputs, window | kind) if window else None
    return None
