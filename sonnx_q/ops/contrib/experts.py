"""ONNX Runtime's mixtures of experts: MoE on floats, and QMoE on packed weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from sonnx_q.errors import InvalidModelError, UnsupportedError
from sonnx_q.formats.dtypes import E4M3, UINT8
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.graph.shapes import rank_of
from sonnx_q.ops.arguments import check_choice
from sonnx_q.ops.composing import cast_like, ints, known_size, or_one, size_of, widened
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.contrib.gates import clamped_swiglu, swish
from sonnx_q.ops.contrib.routing import sparse_mixer, top_experts
from sonnx_q.ops.registry import INTERNAL, expansion
from sonnx_q.ops.sizes import check_sizes, reshaped, sliced, static_shape

_ACTIVATIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "identity": lambda g, x: x,
    "relu": lambda g, x: g("Relu", x),
    "relu2": lambda g, x: g("Pow", g("Relu", x), np.float32(2)),
    "gelu": lambda g, x: g("Gelu", x, approximate="tanh"),
    "geglu": lambda g, x: g("Gelu", x, approximate="tanh"),
    "silu": swish,
    "swiglu": swish,
}
_FP4_BLOCKS = {"fp4": 32, "wfp4afp8": 32, "nvfp4": 16}
_Shape: TypeAlias = tuple[int, int, int]


@dataclass
class _Layer:
    """One of the layers fc1, fc2 and fc3 of all experts. `layout` has attributes of GroupedMatMul."""

    name: str
    weights: Value
    bias: Value | None
    bits: int = 0
    scales: Value | None = None
    zero_points: Value | None = None
    global_scales: Value | None = None
    shape: _Shape = (0, 0, 0)
    """Experts, N and K."""
    layout: dict[str, Any] = field(default_factory=dict)

    @property
    def stored(self) -> tuple[int, ...]:
        check_sizes(f"{self.name}_experts_weights", self.weights, [None] * 3)
        return static_shape(f"{self.name}_experts_weights", self.weights)

    def width(self, elements: int) -> int:
        """What a row of so many takes along the last axis."""
        return -(-elements * self.bits // 8) if self.bits else elements

    def __call__(
        self, g: Builder, x: Value, experts: Value, shares: Value | None = None, rows: Sequence[int] = ()
    ) -> Value:
        count, n, k = self.shape
        check_sizes(f"{self.name}_experts_bias", self.bias, (count, n))
        bias = self.bias and widened(g, sliced(g, self.bias, 1, *rows) if rows else self.bias)
        stacks = self.weights, self.scales, self.zero_points, self.global_scales
        options: dict[str, Any] = self.layout | {
            "N": n,
            "K": k,
            "bits": self.bits,
            "outputs": rows or (0, n, 1),
        }
        return g("GroupedMatMul", x, experts, bias, shares, *stacks, domain=INTERNAL, **options)


def _find_shapes(x: Value, layers: Sequence[_Layer], hidden: int, fusion: int) -> None:
    down = layers[1]
    count, *matrix = down.stored
    hidden = known_size(x, -1) or hidden
    inner = math.prod(matrix) * 8 // (down.bits or 8) // hidden
    shapes = [(count, inner * (2 if fusion else 1), hidden), (count, hidden, inner), (count, inner, hidden)]
    for layer, shape in zip(layers, shapes, strict=False):
        layer.shape = shape


def _read_by_rows(g: Builder, layer: _Layer) -> None:
    """Older files declare [experts, K, N] for the same bytes."""
    count, n, k = layer.shape
    rows = count, n, layer.width(k)
    if layer.stored != rows and layer.stored == (count, k, layer.width(n)):
        layer.weights = g("Reshape", layer.weights, ints(*rows))
    check_sizes(f"{layer.name}_experts_weights", layer.weights, rows)


def _mixture(
    g: Builder,
    x: Value,
    logits: Value,
    layers: Sequence[_Layer],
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
    layers = [_Layer(name, weights, bias) for name, weights, bias in given if weights is not None]
    _find_shapes(x, layers, layers[1].stored[1], fusion)
    for layer in layers:
        _read_by_rows(g, layer)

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


def _with_scales(g: Builder, layer: _Layer, block: tuple[int, int]) -> None:
    count, n, k = layer.shape
    blocks = count, -(-n // block[0]), -(-k // block[1])
    if layer.scales is None:
        raise InvalidModelError(f"{layer.name}_scales is missing")
    if rank_of(layer.scales) == 2 and blocks[2] == 1:
        layer.scales = g("Unsqueeze", layer.scales, ints(2))
    check_sizes(f"{layer.name}_scales", layer.scales, blocks)
    static_shape(f"{layer.name}_scales", layer.scales)
    layer.layout["block"] = block


def _with_global_scales(layer: _Layer) -> None:
    if layer.global_scales is None:
        raise InvalidModelError(f"this quant_type needs a global scale for {layer.name}")
    check_sizes(f"{layer.name}_global_scale", layer.global_scales, layer.shape[:1])


def _read_integers(g: Builder, layer: _Layer, block_size: int) -> None:
    count, n, k = layer.shape
    _read_by_rows(g, layer)
    if not block_size and layer.scales is not None and rank_of(layer.scales) == 3:
        block_size = k // (known_size(layer.scales, 2) or 1)
    _with_scales(g, layer, (1, block_size if block_size and rank_of(layer.scales) == 3 else k))
    by_block = count, n, layer.width(-(-k // layer.layout["block"][1]))
    is_by_channel = layer.layout["block"][1] >= k and rank_of(layer.zero_points) == 2
    check_sizes(
        f"{layer.name}_zero_points", layer.zero_points, (count, layer.width(n)) if is_by_channel else by_block
    )
    layer.global_scales = None


def _read_fp8(g: Builder, layer: _Layer, block_size: int) -> None:
    check_sizes(f"{layer.name}_experts_weights", layer.weights, layer.shape)
    if block_size > 0:
        _with_scales(g, layer, (block_size, block_size))
        layer.global_scales = None
    else:
        _with_global_scales(layer)
        layer.scales, layer.layout["block"] = None, layer.shape[1:]


def _read_fp4(g: Builder, layer: _Layer, block_size: int, is_packed_along_n: bool) -> None:
    count, n, k = layer.shape
    if is_packed_along_n:
        check_sizes(f"{layer.name}_experts_weights", layer.weights, (count, k, layer.width(n)))
    else:
        _read_by_rows(g, layer)
    _with_scales(g, layer, (1, block_size))
    _with_global_scales(layer)
    layer.layout |= {"e2m1": 1, "packed_along_n": int(is_packed_along_n)}


def _read_quantized(
    g: Builder, x: Value, layers: Sequence[_Layer], fusion: int, kind: str, block_size: int, prepacked: int
) -> None:
    check_choice("weights_prepacked", prepacked, (-1, 0, 1))
    if block_size < 0 and kind != "fp8":
        raise InvalidModelError(f"block_size is {block_size}; expected no negative number")
    for layer in layers:
        if dtype_of(layer.weights) != (expected := E4M3 if kind == "fp8" else UINT8):
            raise InvalidModelError(
                f"{layer.name}_experts_weights is {dtype_of(layer.weights)}; expected {expected}"
            )
        if kind != "int" and layer.zero_points is not None:
            raise InvalidModelError(f"quant_type {kind!r} has no zero points")
        check_choice("expert_weight_bits", layer.bits, (2, 3, 4, 8))
        layer.bits = layer.bits if kind == "int" else 0 if kind == "fp8" else 4
    down = layers[1]
    _find_shapes(
        x, layers, (down.scales and kind != "fp8" and known_size(down.scales, 1)) or down.stored[1], fusion
    )
    # -1 is rows for a CPU, and CUTLASS's tiles for a GPU. Only the shape [experts, K, N] betrays the latter.
    is_transposed = any(each.stored[1] == each.shape[2] != each.shape[1] for each in layers)
    if kind == "int" and (prepacked == 1 or (prepacked and is_transposed)):
        raise UnsupportedError("the weights are prepacked for a GPU; export them with weights_prepacked=0")
    # The schema has FP4 in rows like any codes, but its writers and its one kernel pack it along N.
    is_along_n = all(each.stored[1] == each.shape[2] for each in layers) and (kind, prepacked) != ("nvfp4", 1)
    for layer in layers:
        if kind in _FP4_BLOCKS:
            _read_fp4(g, layer, _FP4_BLOCKS[kind], is_along_n)
        else:
            (_read_integers if kind == "int" else _read_fp8)(g, layer, block_size)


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
    check_choice("quant_type", quant_type, ("int", "fp8", *_FP4_BLOCKS))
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
        _Layer(name, weights, bias, bits or expert_weight_bits, scales, zeros, global_scales)
        for name, weights, bias, bits, scales, zeros, global_scales in given
        if weights is not None
    ]
    _read_quantized(g, x, layers, fusion, quant_type, block_size, weights_prepacked)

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
