"""Causal depthwise convolution, which carries the tokens that its window reaches back to."""

from typing import Any

import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import FLOAT32, DType
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.nodes import operands
from sonnx_q.graph.shapes import new_symbol, sizes_of
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.composing import cast_like, ints, known_size, plus, positions, size_of, widened
from sonnx_q.ops.registry import INTERNAL, attributes, expansion
from sonnx_q.ops.sizes import check_sizes, reshaped, shape_from


def tokens_and_channels_swapped(g: Builder, x: Value) -> Value:
    return g("Transpose", x, perm=(0, 2, 1))


@expansion("CausalConv", domain=INTERNAL)
def causal_conv(
    g: Builder,
    x: Value,
    taps: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    dilation: int = 1,
    silu: int = 0,
) -> tuple[Value, Value]:
    """Of float32. The states and x are [batch, tokens, channels], and taps [k, channels]."""
    batch, tokens, channels = (size_of(g, x, axis) for axis in range(3))
    reach = g("Mul", positions(g, size_of(g, taps, 0)), ints(dilation))
    history = g("Mul", g("Sub", size_of(g, taps, 0), ints(1)), ints(dilation))
    state_shape = shape_from(g, batch, history, channels)
    past = g("ConstantOfShape", state_shape) if past is None else g("Reshape", past, state_shape, allowzero=1)
    whole = g("Concat", past, x, axis=1)
    windows = g("Gather", whole, g("Add", g("Unsqueeze", positions(g, tokens), ints(1)), reach), axis=1)
    products = g("Mul", windows, reshaped(g, taps, size_of(g, taps, 0), channels))
    y = plus(g, g("ReduceSum", products, ints(2), keepdims=0), bias and reshaped(g, bias, channels))
    present = g("Slice", whole, tokens, g("Add", tokens, history), ints(1))
    return g("Mul", y, g("Sigmoid", y)) if silu else y, present


@causal_conv.types
def _(*inputs: DType | None, **options: Any) -> list[DType | None]:
    return [FLOAT32] * 2


@causal_conv.shapes
def _(node: ir.Node) -> None:
    x, taps = map(sizes_of, operands(node, 2))
    batch, tokens, channels = x or [new_symbol() for _ in range(3)]
    count = taps[0] if taps else None
    history = (count - 1) * attributes(node)["dilation"] if isinstance(count, int) else new_symbol()
    for output, length in zip(node.outputs, (tokens, history), strict=False):
        output.shape = ir.Shape([batch, length, channels])


def convolve_causally(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    past: Value | None,
    activation: str,
    dilation: int,
) -> tuple[Value, ...]:
    """`causal_conv` of any float type, with a weight [channels, 1, k] as files have it."""
    silu = choice("activation", activation, {"none": 0, "silu": 1, "swish": 1})
    check_sizes("the input", x, [None] * 3)
    batch, channels = known_size(x, 0), known_size(x, 2)
    check_sizes("weight", weight, (channels, 1, None))
    check_sizes("bias", bias, (channels,))
    count = known_size(weight, 2)
    if dilation < 1 or count == 0:
        raise InvalidModelError(
            f"dilation is {dilation} and there are {count} taps; expected at least 1 of each"
        )
    check_sizes("the past state, channels last,", past, (batch, count and (count - 1) * dilation, channels))
    taps = g("Transpose", g("Squeeze", weight, ints(1)), perm=(1, 0))
    wide = [each and widened(g, each) for each in (x, taps, bias, past)]
    results = g.many(2, "CausalConv", *wide, domain=INTERNAL, dilation=dilation, silu=silu)
    return tuple(cast_like(g, y, x) for y in results)


@expansion("CausalConvWithState")
def causal_conv_with_state(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Value, ...]:
    x, past = tokens_and_channels_swapped(g, x), past and tokens_and_channels_swapped(g, past)
    results = convolve_causally(g, x, weight, bias, past, activation, dilation)
    return tuple(tokens_and_channels_swapped(g, y) for y in results)
