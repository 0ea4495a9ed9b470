"""ONNX Runtime's linear attention: LinearAttention, its gates, and GatedDeltaNet, which has both."""

import numpy as np

from sonnx_q.errors import InvalidModelError, UnsupportedError
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.shapes import rank_of, sizes_of
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.composing import cast_like, ints, known_size, size_of, times, widened
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.contrib.ragged import Ragged, check_capacity, check_capture, is_captured, kept_where
from sonnx_q.ops.linear_attention import gates_for, recur, repeated_heads
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.sizes import check_sizes, in_groups, padded_to, reshaped, shape_from, sliced, ungrouped


def _with_state_window(
    g: Builder, inputs: list[Value | None], scale: float, slots: int
) -> tuple[Value, Value]:
    """The states after the last tokens, and zeros for those that there are not. No others are kept."""
    if (past := inputs[3]) is not None:
        past = g("Squeeze", sliced(g, past, 0, slots - 1), ints(0))

    def piece(state: Value | None, *bounds: int) -> list[Value | None]:
        return [state if i == 3 else x and sliced(g, x, 1, *bounds) for i, x in enumerate(inputs)]

    early, state = recur(g, *piece(past, 0, -slots), scale=scale)
    late, _, states = recur(g, *piece(state, -slots), scale=scale, count=3)
    window = padded_to(g, g("Transpose", states, perm=(1, 0, 2, 3, 4)), 0, slots, in_front=True)
    return g("Concat", early, late, axis=1), window


@expansion("LinearAttention", domain=DOMAIN)
def linear_attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Value, Value]:
    """Unlike in ONNX's, there may be fewer query heads than value heads, and fewer key heads too."""
    check_capacity("state_window", state_window)
    decay, beta = gates_for(update_rule, decay, beta)
    queries = in_groups(g, "query", query, q_num_heads)
    k_size = size_of(g, queries, -1)
    keys = reshaped(g, key, g("Shape", key, end=-1), g("Div", size_of(g, key, -1), k_size), k_size)
    values, decay = (
        in_groups(g, "value", value, kv_num_heads),
        decay and in_groups(g, "decay", decay, kv_num_heads),
    )
    inputs = [queries, keys, values, past, decay, beta]
    y, present = (
        _with_state_window(g, inputs, scale, state_window) if state_window else recur(g, *inputs, scale=scale)
    )
    return cast_like(g, ungrouped(g, y), query), cast_like(g, present, past or query)


@expansion("LinearAttentionGate", domain=DOMAIN)
def linear_attention_gate(
    g: Builder, a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None
) -> tuple[Value, Value | None]:
    check_sizes("dt_bias", dt_bias, (known_size(a, -1),))
    check_sizes("decay_scale", decay_scale, (known_size(a, -1),))
    check_sizes("b", b, sizes_of(a))
    decay = g("Mul", decay_scale, g("Softplus", g("Add", widened(g, a), dt_bias)))
    return cast_like(g, decay, a), b and g("Sigmoid", b)


def _split_qkv(g: Builder, packed: Value, past: Value | None) -> tuple[Value, ...]:
    if past is None:
        raise InvalidModelError("packed query, key and value need initial_state")
    width, heads, v_size, k_size = known_size(packed, -1), *(known_size(past, axis) for axis in (1, 2, 3))
    if not (width and heads and v_size and k_size):
        raise UnsupportedError(
            "the sizes of a packed query and of initial_state must be known before the run"
        )
    k_heads, rest = divmod(width - heads * v_size, 2 * k_size)
    if rest or k_heads < 1:
        raise InvalidModelError(f"{width} channels are not the query, key and value of this initial_state")
    parts = g.many(3, "Split", packed, ints(k_heads * k_size, k_heads * k_size, heads * v_size), axis=-1)
    return tuple(
        in_groups(g, "query", x, count) for x, count in zip(parts, (k_heads, k_heads, heads), strict=True)
    )


def _unit_length(g: Builder, x: Value) -> Value:
    return g("Div", x, g("Sqrt", g("Add", g("ReduceSum", g("Mul", x, x), ints(-1)), np.float32(1e-12))))


def _activated_decay(
    g: Builder, decay: Value, a_log: Value | None, dt_bias: Value | None, is_bounded: bool, lower_bound: float
) -> Value:
    if a_log is None or dt_bias is None:
        raise InvalidModelError("a gate_activation needs a_log and dt_bias")
    rate = g("Unsqueeze", g("Exp", a_log), ints(1))
    shifted = g("Add", decay, reshaped(g, dt_bias, size_of(g, a_log, 0), -1))
    if is_bounded:
        return times(g, g("Sigmoid", g("Mul", rate, shifted)), lower_bound)
    return g("Mul", g("Neg", rate), g("Softplus", shifted))


def _transitions(g: Builder, inputs: list[Value | None], capacity: int, captured: Value) -> Value:
    """Of the first tokens: all decays, then all keys, then all that was written to the state under them."""
    past = inputs[3]
    query, key, value, _, decay, beta = (
        None if x is None or x is past else padded_to(g, sliced(g, x, 1, 0, capacity), 1, capacity)
        for x in inputs
    )
    assert key is not None
    assert value is not None
    heads = size_of(g, value, 2)
    factors = g("Exp", decay or g("ConstantOfShape", shape_from(g, g("Shape", value, end=3), 1)))
    if beta is not None:
        after = recur(g, query, key, value, past, decay, beta, scale=1, count=3)[2]
        before = padded_to(g, sliced(g, after, 1, 0, -1), 1, capacity - (past is not None), in_front=True)
        before = before if past is None else g("Concat", g("Unsqueeze", past, ints(1)), before, axis=1)
        keys = g("Unsqueeze", g("Mul", repeated_heads(g, key, heads), factors), ints(3))
        error = g("Sub", value, g("Squeeze", g("MatMul", keys, before), ints(3)))
        value = g("Mul", g("Unsqueeze", beta, ints(3)), error)
    return g("Concat", *(g("Flatten", kept_where(g, captured, x)) for x in (factors, key, value)), axis=1)


@expansion("GatedDeltaNet", domain=DOMAIN)
def gated_delta_net(
    g: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    offsets: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    past: Value | None = None,
    a_log: Value | None = None,
    dt_bias: Value | None = None,
    capture_count: Value | None = None,
    is_capturing: Value | None = None,
    *,
    beta_activation: str = "none",
    chunk_size: int = 64,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Value, Value, Value]:
    check_capture(capture_count, state_update_capacity)
    check_sizes("initial_state", past, [None] * 4)
    if (key is None) != (value is None):
        raise InvalidModelError("key and value are either both given, or both packed into query")
    q, k, v = (widened(g, x) for x in ((query, key, value) if key and value else _split_qkv(g, query, past)))
    if (rank := rank_of(q)) not in ((3,) if offsets else (3, 4)):
        raise InvalidModelError("expected a query of 3 axes or, without cu_seqlens, of 4")
    check_sizes("key", k, sizes_of(q))
    if qk_l2_norm:
        q, k = _unit_length(g, q), _unit_length(g, k)

    decay, beta = (x and widened(g, x) for x in gates_for(update_rule, decay, beta))
    forms = {"none": None, "softplus": False, "qwen": False, "sigmoid": True, "kda": True}
    is_bounded = choice("gate_activation", gate_activation, forms)
    if decay is not None:
        decay = decay if rank_of(decay) == rank else g("Unsqueeze", decay, ints(-1))
        if is_bounded is not None:
            decay = _activated_decay(g, decay, a_log, dt_bias, is_bounded, gate_lower_bound)
    if choice("beta_activation", beta_activation, {"none": False, "sigmoid": True}) and beta:
        beta = g("Sigmoid", beta)

    # Padding has keys of zero and no decay, so it leaves the state as it is.
    ragged, by_token = None if offsets is None else Ragged(g, offsets), [q, k, v, decay, beta]
    if ragged is not None:
        by_token = [x and ragged.padded(x) for x in by_token]
    elif rank == 3:
        if past is None:
            raise InvalidModelError("without cu_seqlens, initial_state must give the batch size")
        leading = shape_from(g, size_of(g, past, 0), g("Div", size_of(g, q, 0), size_of(g, past, 0)))
        by_token = [x and reshaped(g, x, leading, g("Shape", x, start=1)) for x in by_token]
    inputs = [*by_token[:3], past and g("Transpose", past, perm=(0, 1, 3, 2)), *by_token[3:]]
    y, present = recur(g, *inputs, scale=scale)

    record = g("ConstantOfShape", shape_from(g, size_of(g, y, 0), 0))
    if state_update_capacity:
        lengths = size_of(g, y, 1) if ragged is None else ragged.lengths
        captured = is_captured(g, capture_count, state_update_capacity, lengths)
        if is_capturing is not None:
            captured = g("And", captured, g("Cast", is_capturing, to=9))
        record = _transitions(g, inputs, state_update_capacity, captured)
    y = g("Reshape", y, g("Shape", v), allowzero=1) if ragged is None else ragged.packed(y, q)
    return cast_like(g, y, query), g("Transpose", present, perm=(0, 1, 3, 2)), record
