"""Operators that ONNX Runtime had before ONNX did, and that old exports still hold."""

from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.composing import ints, number_like
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.registry import expansion


@expansion("Trilu", domain=DOMAIN)
def trilu(g: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return g("Trilu", x, k, upper=upper)


@expansion("Range", domain=DOMAIN)
def range_(g: Builder, start: Value, limit: Value, delta: Value | None = None) -> Value:
    return g("Range", *(g("Reshape", x, ints()) for x in (start, limit, delta or number_like(g, 1, start))))


@expansion("Pad", domain=DOMAIN)
def pad(g: Builder, x: Value, pads: Value, value: Value | None = None, *, mode: str = "constant") -> Value:
    return g("Pad", x, g("Reshape", pads, ints(-1)), value and g("Reshape", value, ints()), mode=mode)


@expansion("GatherND", domain=DOMAIN)
def gather_nd(g: Builder, x: Value, indices: Value) -> Value:
    return g("GatherND", x, g("Cast", indices, to=7))


@expansion("ExpandDims", domain=DOMAIN)
def expand_dims(g: Builder, x: Value, axis: Value) -> Value:
    return g("Unsqueeze", x, g("Reshape", g("Cast", axis, to=7), ints(1)))


@expansion("GridSample", domain=DOMAIN)
def grid_sample(
    g: Builder,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
) -> Value:
    mode = choice("mode", mode, {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"})
    return g("GridSample", x, grid, align_corners=align_corners, mode=mode, padding_mode=padding_mode)
