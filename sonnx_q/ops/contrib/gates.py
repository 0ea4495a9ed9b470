"""ONNX Runtime's gates and gated norms, for linear attention, experts and hyper-connections."""

import numpy as np

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.shapes import rank_of, sizes_of
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.composing import cast_like, ints, known_size, size_of, times, widened
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.sizes import check_sizes, in_groups, reshaped, ungrouped


def swish(g: Builder, x: Value, alpha: float = 1) -> Value:
    return g("Mul", x, g("Sigmoid", times(g, x, alpha)))


def clamped_swiglu(
    g: Builder, gate: Value, up: Value, alpha: float, beta: float, limit: float | None, clamps_after: int = 0
) -> tuple[Value, Value]:
    """The two factors, of float32."""
    if limit is None:
        gate = swish(g, gate, alpha)
    else:
        top = np.float32(limit)
        up = g("Clip", up, -top, top)
        gate = g("Min", swish(g, gate, alpha), top) if clamps_after else swish(g, g("Min", gate, top), alpha)
    return gate, g("Add", up, np.float32(beta)) if beta else up


@expansion("SwiGLU", domain=DOMAIN)
def swiglu(
    g: Builder,
    gate: Value,
    up: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    limit: float = 0.0,
    round_activation: int = 0,
) -> Value:
    if up is None:
        gate, up = g.many(2, "Split", gate, axis=-1, num_outputs=2)
    check_sizes("up", up, sizes_of(gate))
    wide = widened(g, gate), widened(g, up)
    activated, linear = clamped_swiglu(
        g, *wide, activation_alpha, activation_beta, limit if limit > 0 else None
    )
    if round_activation:
        activated = widened(g, cast_like(g, activated, gate))
    return cast_like(g, g("Mul", activated, linear), gate)


@expansion("ScaledSiLU", domain=DOMAIN)
def scaled_silu(g: Builder, x: Value, scale: Value | None = None, *, alpha: float = 1.0) -> Value:
    factor = np.float32(alpha) if scale is None else g("Reshape", widened(g, scale), ints())
    scaled = cast_like(g, g("Mul", widened(g, x), factor), x)
    return swish(g, scaled)


@expansion("GatedAdd", domain=DOMAIN)
def gated_add(g: Builder, x: Value, y: Value, gate: Value, gate_weight: Value | None = None) -> Value:
    if gate_weight is not None:
        gate = g("Sigmoid", g("MatMul", gate, gate_weight))
    sizes = sizes_of(x)
    check_sizes("Y", y, sizes)
    check_sizes("the gate", gate, sizes and (*sizes[:-1], 1))
    return g("Add", x, g("Mul", y, gate))


def _unit_rms(g: Builder, x: Value, epsilon: float, scale: Value | None = None) -> Value:
    """Along the last axis, in float32. The scale may differ from row to row."""
    unit = g("RMSNormalization", widened(g, x), np.ones(1, np.float32), epsilon=epsilon)
    return unit if scale is None else g("Mul", unit, widened(g, scale))


@expansion("GatedRMSNorm", domain=DOMAIN)
def gated_rms_norm(
    g: Builder, x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5
) -> Value:
    is_silu = choice("activation", activation, {"silu": True, "swish": True, "sigmoid": False})
    check_sizes("scale", scale, (None,))
    check_sizes("gate", gate, sizes_of(x))
    if (width := known_size(x, -1)) and (known := known_size(scale, 0)) and width % known:
        raise InvalidModelError(f"the {width} channels of X are no multiple of the {known} of scale")
    size, gate = size_of(g, scale, 0), widened(g, gate)
    groups = reshaped(g, widened(g, x), g("Shape", x, end=-1), g("Div", size_of(g, x, -1), size), size)
    normed = ungrouped(g, g("RMSNormalization", groups, widened(g, scale), epsilon=epsilon))
    return cast_like(g, g("Mul", normed, swish(g, gate) if is_silu else g("Sigmoid", gate)), x)


def _branches(g: Builder, x: Value, num_branches: int) -> Value:
    """[..., branches, channels] of float32."""
    return widened(g, in_groups(g, "the input", x, num_branches) if num_branches else x)


def _as_given(g: Builder, branches: Value, x: Value, num_branches: int) -> Value:
    return cast_like(g, ungrouped(g, branches) if num_branches else branches, x)


def _by_branch(g: Builder, gates: Value, branches: Value) -> Value:
    """Gates for each branch, or for each channel of each, so that they broadcast."""
    if (sizes := sizes_of(branches)) and (rank := rank_of(gates)) is not None:
        check_sizes("the mix", gates, (*sizes[:-1], None) if rank >= len(sizes) else (*sizes[:-2], None))
    return g("Reshape", widened(g, gates), g("Concat", g("Shape", branches, end=-1), ints(-1), axis=0))


@expansion("BranchwiseRMSNorm", domain=DOMAIN)
def branchwise_rms_norm(
    g: Builder, x: Value, scale: Value | None = None, *, epsilon: float = 1e-5, num_branches: int = 0
) -> Value:
    branches = _branches(g, x, num_branches)
    scale = scale and reshaped(g, scale, -1, size_of(g, branches, -1))
    return _as_given(g, _unit_rms(g, branches, epsilon, scale), x, num_branches)


@expansion("HyperConnectionPreMix", domain=DOMAIN)
def pre_mix(
    g: Builder, x: Value, gates: Value, *, num_branches: int = 0, reduction_scale: float = 1.0
) -> Value:
    branches = _branches(g, x, num_branches)
    total = g("ReduceSum", g("Mul", branches, _by_branch(g, gates, branches)), ints(-2), keepdims=0)
    return cast_like(g, times(g, total, reduction_scale), x)


@expansion("HyperConnectionPostMix", domain=DOMAIN)
def post_mix(
    g: Builder, x: Value, block: Value, gates: Value, mixing: Value | None = None, *, num_branches: int = 0
) -> Value:
    branches = _branches(g, x, num_branches)
    if sizes := sizes_of(branches):
        check_sizes("block_output", block, (*sizes[:-2], sizes[-1]))
        check_sizes("stream_mix", mixing, (*sizes[:-1], sizes[-2]))
    injected = g("Mul", _by_branch(g, gates, branches), g("Unsqueeze", widened(g, block), ints(-2)))
    if mixing is not None:
        branches = g("Einsum", widened(g, mixing), branches, equation="...ck,...ch->...kh")
    return _as_given(g, g("Add", branches, injected), x, num_branches)


@expansion("EngramGate", domain=DOMAIN)
def engram_gate(
    g: Builder,
    key: Value,
    query: Value,
    value: Value,
    key_scale: Value,
    query_scale: Value,
    conv_scale: Value | None = None,
    *,
    epsilon: float = 1e-5,
) -> tuple[Value, Value | None]:
    check_sizes("query", query, sizes_of(key))
    products = g("Mul", _unit_rms(g, key, epsilon, key_scale), _unit_rms(g, query, epsilon, query_scale))
    dot = g("Div", g("ReduceSum", products, ints(-1)), g("Sqrt", cast_like(g, size_of(g, key, -1), products)))
    root = g("Mul", g("Sign", dot), g("Sqrt", g("Max", g("Abs", dot), np.float32(1e-6))))
    gated = g("Mul", g("Sigmoid", root), g("Unsqueeze", widened(g, value), ints(2)))
    return cast_like(g, gated, key), conv_scale and cast_like(
        g, _unit_rms(g, gated, epsilon, conv_scale), key
    )
