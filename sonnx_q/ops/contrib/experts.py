"""ONNX Runtime's mixtures of experts: MoE on floats, and QMoE on packed weights."""

from collections.abc import Callable, Sequence

import numpy as np

from sonnx_q.errors import InvalidModelError, UnsupportedError
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.shapes import rank_of
from sonnx_q.ops.arguments import check_choice
from sonnx_q.ops.composing import cast_like, ints, or_one, size_of, widened
from sonnx_q.ops.contrib.expert_layers import FP4_BLOCKS, Layer, find_shapes, read_by_rows, read_quantized
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.contrib.gates import clamped_swiglu, swish
from sonnx_q.ops.contrib.routing import sparse_mixer, top_experts
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.sizes import check_sizes, reshaped

_ACTIVATIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "identity": lambda g, x: x,
    "relu": lambda g, x: g("Relu", x),
    "relu2": lambda g, x: g("Pow", g("Relu", x), np.float32(2)),
    "gelu": lambda g, x: g("Gelu", x, approximate="tanh"),
    "geglu": lambda g, x: g("Gelu", x, approximate="tanh"),
    "silu": swish,
    "swiglu": swish,
}


def _mixture(
    g: Builder,
    x: Value,
    logits: Value,
    layers: Sequence[Layer],
    shares_of: Callable[[Value, Value, Value], Value],
    *,
    activation_alpha: float,
    activation_beta: float,
    activation_type: str,
    k: int,
    swiglu_fusion: int,
    swiglu_limit: float | None,
    swiglu_limit_after_activation: int,
    use_sparse_mixer: int,
) -> Value:
    """`shares_of` is given all logits, the chosen ones, and their experts."""
    first, down, *third = layers
    count, hidden, inner = down.shape
    if rank_of(x) not in (None, 2, 3):
        raise InvalidModelError(f"the input has {rank_of(x)} axes; expected 2 or 3")
    check_sizes("router_probs", logits, (None, count))
    check_choice("swiglu_limit_after_activation", swiglu_limit_after_activation, (0, 1))
    if use_sparse_mixer and k != 2:
        raise InvalidModelError(f"k is {k}, but the sparse mixer chooses 2 experts")
    logits = reshaped(g, widened(g, logits), size_of(g, logits, 0), count)
    best, experts = top_experts(g, logits, k, count)
    shares = (
        sparse_mixer(g, logits, best, experts, count)
        if use_sparse_mixer
        else shares_of(logits, best, experts)
    )

    rows = reshaped(g, widened(g, x), size_of(g, logits, 0), 1, hidden)
    up = third[0](g, rows, experts) if third else None
    if swiglu_fusion:
        halves = {1: ((0, 2 * inner, 2), (1, 2 * inner, 2)), 2: ((0, inner, 1), (inner, 2 * inner, 1))}
        gate, up = (first(g, rows, experts, rows=half) for half in halves[swiglu_fusion])
    else:
        gate = first(g, rows, experts)
    if activation_type == "swiglu" and up is not None:
        gate, up = clamped_swiglu(
            g, gate, up, activation_alpha, activation_beta, swiglu_limit, swiglu_limit_after_activation
        )
    else:
        gate = _ACTIVATIONS[activation_type](g, gate)
    y = down(g, gate if up is None else g("Mul", gate, up), experts, shares)
    return cast_like(g, g("Reshape", y, g("Shape", x), allowzero=1), x)


def _fusion(activation: str, fusion: int, has_third_layer: bool) -> int:
    """How fc1 holds the gate and the linear half, or 0 if it holds only one."""
    check_choice("activation_type", activation, _ACTIVATIONS)
    check_choice("swiglu_fusion", fusion, (0, 1, 2))
    if activation not in ("swiglu", "geglu"):
        return 0
    if bool(fusion) == has_third_layer:
        raise InvalidModelError(f"{activation} needs either fc3_experts_weights or a swiglu_fusion of 1 or 2")
    return fusion


@expansion("MoE", domain=DOMAIN)
def mixture_of_experts(
    g: Builder,
    x: Value,
    logits: Value,
    weights_1: Value,
    bias_1: Value | None,
    weights_2: Value,
    bias_2: Value | None = None,
    weights_3: Value | None = None,
    bias_3: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Value:
    fusion = _fusion(activation_type, swiglu_fusion, weights_3 is not None)
    given = ("fc1", weights_1, bias_1), ("fc2", weights_2, bias_2), ("fc3", weights_3, bias_3)
    layers = [Layer(name, weights, bias) for name, weights, bias in given if weights is not None]
    find_shapes(x, layers, layers[1].stored[1], fusion)
    for layer in layers:
        read_by_rows(g, layer)

    def shares(logits: Value, best: Value, experts: Value) -> Value:
        if normalize_routing_weights:
            return g("Softmax", best)
        return g("GatherElements", g("Softmax", logits), experts, axis=1)

    return _mixture(
        g,
        x,
        logits,
        layers,
        shares,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activation_type=activation_type,
        k=k,
        swiglu_fusion=fusion,
        swiglu_limit=swiglu_limit,
        swiglu_limit_after_activation=swiglu_limit_after_activation,
        use_sparse_mixer=use_sparse_mixer,
    )


@expansion("QMoE", domain=DOMAIN)
def quantized_mixture_of_experts(
    g: Builder,
    x: Value,
    logits: Value,
    weights_1: Value,
    scales_1: Value | None,
    bias_1: Value | None,
    weights_2: Value,
    scales_2: Value | None = None,
    bias_2: Value | None = None,
    weights_3: Value | None = None,
    scales_3: Value | None = None,
    bias_3: Value | None = None,
    zeros_1: Value | None = None,
    zeros_2: Value | None = None,
    zeros_3: Value | None = None,
    router_weights: Value | None = None,
    global_scales_1: Value | None = None,
    global_scales_2: Value | None = None,
    act_scale_1: Value | None = None,
    act_scale_2: Value | None = None,
    act_block_scale_1: Value | None = None,
    act_block_scale_2: Value | None = None,
    *,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
    weights_prepacked: int = -1,
) -> Value:
    """`accuracy_level` and "wfp4afp8" permit rounding the activations: here `precision` decides."""
    check_choice("quant_type", quant_type, ("int", "fp8", *FP4_BLOCKS))
    if act_scale_1 or act_scale_2 or act_block_scale_1 or act_block_scale_2:
        raise UnsupportedError(
            "activation scales are not implemented: the schema does not say how they apply"
        )
    fusion = _fusion(activation_type, swiglu_fusion, weights_3 is not None)
    given = (
        ("fc1", weights_1, bias_1, fc1_expert_weight_bits, scales_1, zeros_1, global_scales_1),
        ("fc2", weights_2, bias_2, fc2_expert_weight_bits, scales_2, zeros_2, global_scales_2),
        ("fc3", weights_3, bias_3, fc3_expert_weight_bits, scales_3, zeros_3, None),
    )
    layers = [
        Layer(name, weights, bias, bits or expert_weight_bits, scales, zeros, global_scales)
        for name, weights, bias, bits, scales, zeros, global_scales in given
        if weights is not None
    ]
    read_quantized(g, x, layers, fusion, quant_type, block_size, weights_prepacked)

    def shares(logits: Value, best: Value, experts: Value) -> Value:
        """Unlike MoE's CPU kernel, QMoE's always takes the softmax of the chosen logits alone."""
        if router_weights is None:
            return g("Softmax", best)
        table = g("Reshape", widened(g, router_weights), g("Shape", logits), allowzero=1)
        chosen = g("GatherElements", table, experts, axis=1)
        return (
            g("Div", chosen, or_one(g, g("ReduceSum", chosen, ints(1))))
            if normalize_routing_weights
            else chosen
        )

    return _mixture(
        g,
        x,
        logits,
        layers,
        shares,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activation_type=activation_type,
        k=k,
        swiglu_fusion=fusion,
        swiglu_limit=swiglu_limit,
        swiglu_limit_after_activation=swiglu_limit_after_activation,
        use_sparse_mixer=use_sparse_mixer,
    )
