"""ONNX Runtime's causal convolutions, with their other layouts and their records for speculative decoding."""

import numpy as np

from sonnx_q.errors import InvalidModelError, UnsupportedError
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.arguments import check_choice
from sonnx_q.ops.causal_convolution import convolve_causally, tokens_and_channels_swapped
from sonnx_q.ops.composing import cast_like, ints, size_of, with_rank
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.contrib.ragged import Ragged, check_capacity, check_capture, is_captured, kept_where
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.sizes import check_sizes, padded_to, reshaped, shape_from, sliced, static_shape


def _first_tokens(g: Builder, x: Value, count: int) -> Value:
    return padded_to(g, sliced(g, x, 1, 0, count), 1, count)


def _state_window(g: Builder, x: Value, past: Value, history: int, slots: int) -> Value:
    """[slots, batch, history, channels]: the states after the last tokens, with zeros in front."""
    fed = g("Add", size_of(g, x, 1), np.arange(1 - slots, 1)[:, None])
    rows = g("Add", g("Max", fed, ints(0)), np.arange(history))
    states = g("Gather", g("Concat", past, x, axis=1), rows, axis=1)
    return kept_where(g, g("Greater", fed, ints(0)), g("Transpose", states, perm=(1, 0, 2, 3)))


@expansion("CausalConvWithState", domain=DOMAIN)
def causal_conv_with_state(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    ndim: int = 1,
    state_channels_last: int = -1,
    state_length: int = 0,
    state_update_capacity: int = 0,
    state_window: int = 0,
) -> tuple[Value, Value, Value | None]:
    if ndim != 1:
        raise UnsupportedError(f"ndim is {ndim}, and the schema gives the padding and the state only for 1")
    check_choice("state_channels_last", state_channels_last, (-1, 0, 1))
    check_capacity("state_window", state_window)
    check_capacity("state_update_capacity", state_update_capacity)
    x, rank = with_rank(g, x, 3)
    is_state_last = bool(channels_last) if state_channels_last < 0 else bool(state_channels_last)
    channels, _, taps = static_shape("weight", weight)
    history = (taps - 1) * dilation
    if min(input_channel_offset, input_channels) < 0 or state_length < (history if state_length else 0):
        raise InvalidModelError(
            f"expected no negative channel, and a state_length of 0 or at least {history}"
        )
    if (rank != 3 and not channels_last) or (state_window and state_length):
        raise InvalidModelError(
            "only channels_last allows more than 3 axes, and state_window no state_length"
        )

    channel_axes = g("Shape", x, start=2) if rank > 3 else None
    if past is not None and state_window:
        past = g("Squeeze", sliced(g, past, 0, state_window - 1), ints(0))
    if channel_axes is not None:
        x, past = (each and g("Reshape", each, ints(0, 0, channels)) for each in (x, past))  # type: ignore[assignment]
    x = x if channels_last else tokens_and_channels_swapped(g, x)
    past = past if past is None or is_state_last else tokens_and_channels_swapped(g, past)
    if input_channel_offset or input_channels:
        x = sliced(g, x, 2, input_channel_offset, input_channel_offset + (input_channels or 2**62))

    kept = state_length or history
    if kept > history or state_window:
        if past is None:
            past = cast_like(g, g("ConstantOfShape", shape_from(g, size_of(g, x, 0), kept, channels)), x)
        check_sizes("the past state, channels last,", past, (None, kept, channels))
        y, _ = convolve_causally(g, x, weight, bias, sliced(g, past, 1, kept - history), activation, dilation)
        if state_window:
            present = _state_window(g, x, past, history, state_window)
        else:
            present = sliced(g, g("Concat", past, x, axis=1), 1, -kept)
    else:
        y, present = convolve_causally(g, x, weight, bias, past, activation, dilation)

    if not is_state_last:
        present = g("Transpose", present, perm=(0, 1, 3, 2) if state_window else (0, 2, 1))
    if channel_axes is not None:
        y, present = (reshaped(g, each, g("Shape", each, end=-1), channel_axes) for each in (y, present))
    record = _first_tokens(g, x, state_update_capacity) if state_update_capacity else None
    return y if channels_last else tokens_and_channels_swapped(g, y), present, record


def _with_dynamic_taps(
    g: Builder, x: Value, previous: Value, weight: Value, deltas: Value, mask: Value, offset: int, group: int
) -> Value:
    """Two taps that differ from token to token. Each step rounds to the type of x, as the schema demands."""
    groups = np.arange(static_shape("weight", weight)[0]) // group

    def tap(stored: int, projected: int) -> Value:
        delta = g("Gather", g("Gather", deltas, np.int64(projected), axis=1), groups, axis=1)
        return g("Add", g("Reshape", sliced(g, weight, 2, stored, stored + 1), ints(-1)), delta)

    return g("Add", g("Mul", x, tap(1, offset)), g("Mul", g("Mul", previous, tap(0, offset + 1)), mask))


@expansion("VarlenCausalConvWithState", domain=DOMAIN)
def varlen_causal_conv_with_state(
    g: Builder,
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None,
    past: Value,
    capture_count: Value | None = None,
    deltas: Value | None = None,
    previous_mask: Value | None = None,
    *,
    activation: str = "none",
    delta_offset: int = 0,
    dilation: int = 1,
    group_size: int = 1,
    state_update_capacity: int = 0,
) -> tuple[Value, Value, Value | None]:
    check_capture(capture_count, state_update_capacity)
    ragged, taps = Ragged(g, offsets), static_shape("weight", weight)[-1]
    tokens, past = ragged.padded(x), tokens_and_channels_swapped(g, past)
    whole = g("Concat", past, tokens, axis=1)
    if deltas is None and previous_mask is None:
        y = ragged.packed(convolve_causally(g, tokens, weight, bias, past, activation, dilation)[0], x)
    elif deltas and previous_mask and (taps, dilation, activation, bias) == (2, 1, "none", None):
        if group_size < 1 or delta_offset < 0:
            raise InvalidModelError("expected a positive group_size, and a delta_offset that is not negative")
        previous = ragged.packed(sliced(g, whole, 1, 0, -1), x)
        y = _with_dynamic_taps(g, x, previous, weight, deltas, previous_mask, delta_offset, group_size)
    else:
        raise InvalidModelError(
            "kernel_delta and previous_mask need each other, 2 taps, and no dilation, activation or bias"
        )
    rows = g("Add", g("Unsqueeze", ragged.lengths, ints(1, 2)), np.arange((taps - 1) * dilation)[:, None])
    present = tokens_and_channels_swapped(g, g("GatherND", whole, rows, batch_dims=1))
    record = _first_tokens(g, tokens, state_update_capacity)
    if state_update_capacity:
        record = kept_where(g, is_captured(g, capture_count, state_update_capacity, ragged.lengths), record)
    return y, present, record
