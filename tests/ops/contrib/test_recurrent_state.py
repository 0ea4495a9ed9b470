"""Linear attention and causal convolution, in ONNX's forms and in ONNX Runtime's."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import sonnx_q
from sonnx_q import _native
from tests.ops.cases import Case, normal, positive, table
from tests.ops.contrib.layers import assert_near, check_layer, sigmoid
from tests.ops.contrib.oracle import int32, ms
from tests.support import needs_onnx_1_24, run_onnxruntime

RULES = "linear", "gated", "delta", "gated_delta"
HALVES = np.float16, ml_dtypes.bfloat16


def operands(rule="gated_delta", heads=(2, 2, 2), sizes=(8, 20), tokens=5, by_key=False, betas=None):
    (q, k, v), (k_size, v_size) = heads, sizes
    return [
        normal(2, tokens, q * k_size),
        normal(2, tokens, k * k_size, seed=1) / np.float32(2 * k_size**0.5),
        normal(2, tokens, v * v_size, seed=2),
        normal(2, v, k_size, v_size),
        -positive(2, tokens, v * (k_size if by_key else 1)) / 4 if "gated" in rule else None,
        sigmoid(normal(2, tokens, betas or v)) if "delta" in rule else None,
    ]


def attention(rule="gated_delta", heads=(2, 2, 2), *, past=True, attributes=(), **sizes):
    inputs = operands(rule, heads, **sizes)
    inputs[3] = inputs[3] if past else None
    options = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule, **dict(attributes)}
    return ms("LinearAttention", *inputs, outputs=2, **options)


def narrowed(case, dtype, but=()):
    """The case in a half type, and what ONNX Runtime makes of the same values in float32."""
    is_narrow = [x is not None and x.dtype == np.float32 and i not in but for i, x in enumerate(case.inputs)]
    narrow = [x.astype(dtype) if cast else x for x, cast in zip(case.inputs, is_narrow, strict=True)]
    case.inputs = [x.astype(np.float32) if cast else x for x, cast in zip(narrow, is_narrow, strict=True)]
    wide = run_onnxruntime(*case.model())
    case.inputs = narrow
    return case, wide


@table(
    *(attention(rule) for rule in RULES),
    *(attention(rule, (6, 2, 2), sizes=(5, 7), by_key=True, betas=1) for rule in RULES),
    attention(heads=(2, 2, 6), sizes=(16, 133), attributes={"scale": 0.3, "chunk_size": 2}),
    attention(heads=(4, 2, 4), sizes=(32, 64), by_key=True, past=False),
    attention(sizes=(9, 128), tokens=1),
)
def test_linear_attention_as_onnxruntime_has_it(case, isa):
    assert check_layer(case) == ["linear_attention"]


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_are_rounded_once_and_a_state_keeps_its_type(dtype):
    case, wide = narrowed(attention(), dtype)
    check_layer(case, expected=[y.astype(dtype) for y in wide])
    case, (y, state) = narrowed(attention(), dtype, but=[3])
    check_layer(case, expected=[y.astype(dtype), state])


@pytest.mark.parametrize("tokens", [0, 1, 4])
@pytest.mark.parametrize(("heads", "options"), [((4, 2, 2), {}), ((2, 2, 4), {"v_num_heads": 4})])
@pytest.mark.parametrize("rule", RULES)
@needs_onnx_1_24
def test_the_standard_operator_and_its_trajectory(rule, heads, options, tokens):
    options = options | {"q_num_heads": heads[0], "kv_num_heads": 2, "update_rule": rule}
    case = Case("LinearAttention", *operands(rule, heads, tokens=tokens), opset=29, outputs=3, **options)
    model, feed = case.model()
    assert check_layer(case, expected=ReferenceEvaluator(model).run(None, feed)) == ["linear_attention"]


def window_of(states, slots):
    return np.stack(([np.zeros_like(states[0])] * slots + states)[-slots:])


@pytest.mark.parametrize("slots", [1, 3, 8])
def test_a_window_holds_the_states_after_the_last_tokens(slots):
    states = []
    for end in range(1, 6):
        case = attention()
        case.inputs = [x if i == 3 else x[:, :end] for i, x in enumerate(case.inputs)]
        y, state = run_onnxruntime(*case.model())
        states.append(state)
    case.attributes["state_window"], case.inputs[3] = slots, window_of([case.inputs[3]], slots)
    check_layer(case, expected=[y, window_of(states, slots)])


def convolution(tokens=6, channels=37, taps=4, bias=True, past=True, **attributes):
    x, state = (
        normal(2, channels, tokens),
        normal(2, channels, (taps - 1) * attributes.get("dilation", 1), seed=1),
    )
    x, state = (each.swapaxes(1, 2) if attributes.get("channels_last") else each for each in (x, state))
    inputs = x, normal(channels, 1, taps), normal(channels) if bias else None, state if past else None
    return ms("CausalConvWithState", *inputs, outputs=2, **attributes)


def in_pieces(case, fed, axis, cuts, threads):
    inputs, results = list(case.inputs), []
    for first, end in itertools.pairwise(cuts):
        piece = [x.take(range(first, end), axis) if i in fed else x for i, x in enumerate(inputs)]
        model, feed = ms(case.op_type, *piece, outputs=2, **case.attributes).model()
        y, inputs[3] = sonnx_q.prepare(model, threads=threads).run(feed)
        results.append(y)
    return np.concatenate(results, axis), inputs[3]


@pytest.mark.parametrize(
    ("case", "fed", "axis"),
    [
        (attention(sizes=(64, 150), tokens=9), (0, 1, 2, 4, 5), 1),
        (attention(heads=(4, 2, 2), sizes=(64, 150), tokens=9, by_key=True), (0, 1, 2, 4, 5), 1),
        (convolution(9, 3000, activation="silu"), (0,), 2),
    ],
)
def test_the_bits_depend_on_neither_pieces_nor_threads(case, fed, axis, isa):
    np.testing.assert_equal(
        in_pieces(case, fed, axis, (0, 1, 4, 5, 9), 3), in_pieces(case, fed, axis, (0, 9), 1)
    )


@pytest.mark.parametrize("case", [attention(sizes=(64, 150)), convolution(activation="silu")], ids=str)
def test_all_targets_give_the_same_bits(case, monkeypatch):
    results = []
    for target in _native.targets():
        monkeypatch.setenv("SONNX_Q_ISA", target)
        results.append(list(case.run()))
    np.testing.assert_equal(results[1:], results[:-1])


@table(
    convolution(),
    convolution(1, activation="silu", bias=False),
    convolution(2, past=False, activation="swish"),
    convolution(taps=1),
    convolution(dilation=3),
    convolution(dilation=2, channels_last=1),
    ms(
        "CausalConvWithState",
        normal(2, 5, 3, 4),
        normal(12, 1, 3),
        None,
        normal(2, 2, 3, 4),
        outputs=2,
        channels_last=1,
    ),
)
def test_the_convolution_as_onnxruntime_has_it(case, isa):
    assert check_layer(case, (0, 3)) == ["causal_convolution"]


@pytest.mark.parametrize("dtype", HALVES)
def test_a_convolution_of_halves(dtype):
    case, wide = narrowed(convolution(activation="silu"), dtype)
    check_layer(case, expected=[y.astype(dtype) for y in wide])


@pytest.mark.parametrize("tokens", [0, 1, 7])
@needs_onnx_1_24
def test_the_standard_convolution(tokens):
    options = {"dilation": 2, "activation": "silu"}
    case = Case("CausalConvWithState", *convolution(tokens, **options).inputs, opset=29, outputs=2, **options)
    model, feed = case.model()
    expected = ReferenceEvaluator(model).run(None, feed) if tokens else [case.inputs[0], case.inputs[3]]
    assert check_layer(case, expected=expected) == ["causal_convolution"]


@pytest.mark.parametrize("slots", [1, 3, 8])
def test_a_convolutions_window_of_states(slots):
    case = convolution()
    whole, y = np.concatenate([case.inputs[3], case.inputs[0]], 2), run_onnxruntime(*case.model())[0]
    case.attributes["state_window"], case.inputs[3] = slots, window_of([case.inputs[3]], slots)
    check_layer(case, expected=[y, window_of([whole[..., t : t + 3] for t in range(1, 7)], slots)])


def test_a_slice_of_the_channels_with_a_long_state_in_another_layout_and_a_record():
    case = convolution(channels_last=1)
    (x, weight, bias, past), y = case.inputs, run_onnxruntime(*case.model())[0]
    wider, longer = np.pad(x, [(0, 0), (0, 0), (2, 1)]), np.concatenate([normal(2, 5, 37), past], 1)
    options = {"input_channel_offset": 2, "input_channels": 37, "state_length": 8, "state_channels_last": 0}
    case = ms(
        case.op_type,
        wider,
        weight,
        bias,
        longer.swapaxes(1, 2),
        outputs=3,
        channels_last=1,
        state_update_capacity=7,
        **options,
    )
    state = np.concatenate([longer, x], 1)[:, -8:].swapaxes(1, 2)
    check_layer(case, expected=[y, state, np.pad(x, [(0, 0), (0, 1), (0, 0)])])


OFFSETS = int32([0, 1, 6, 8])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_convolutions_of_sequences_that_lie_end_to_end(dtype):
    x, weight, bias, past = (normal(*s, dtype=dtype) for s in ((8, 6), (6, 1, 3), (6,), (3, 6, 4)))
    options = {"dilation": 2, "activation": "silu", "state_update_capacity": 3, "outputs": 3}
    case = ms("VarlenCausalConvWithState", x, weight, OFFSETS, bias, past, int32([2, 9, 1]), **options)
    check_layer(case, native=False)
    check_layer(ms(case.op_type, x, weight, OFFSETS, None, past[..., :2], outputs=2), native=False)


def test_taps_that_differ_from_token_to_token():
    x, w, past, deltas, mask = (
        normal(*s, dtype=np.float16) for s in ((8, 6), (6, 1, 2), (3, 6, 1), (8, 3, 2), (8, 1))
    )
    previous = np.roll(x, 1, 0)
    previous[OFFSETS[:-1]] = past[..., 0]
    y = (
        x * (w[:, 0, 1] + deltas[:, 1].repeat(3, 1))
        + previous * (w[:, 0, 0] + deltas[:, 2].repeat(3, 1)) * mask
    )
    inputs = x, w, OFFSETS, None, past, None, deltas, mask
    case = ms("VarlenCausalConvWithState", *inputs, outputs=2, group_size=3, delta_offset=1)
    check_layer(case, expected=[y, x[OFFSETS[1:] - 1, :, None]], native=False, error=1e-9)


def delta_net(leading=(8,), batch=2, by_key=False, offsets=None, is_packed=False, more=(), **attributes):
    q, k, v = normal(*leading, 2, 8), normal(*leading, 2, 8, seed=1) / 4, normal(*leading, 4, 6)
    if is_packed:
        q, k, v = np.concatenate([x.reshape(*leading, -1) for x in (q, k, v)], -1), None, None
    rule, by_row = attributes.get("update_rule", "gated_delta"), [8] * by_key
    decay = -positive(*leading, 4, *by_row) / 4 if "gated" in rule else None
    beta = sigmoid(normal(*leading, 4)) if "delta" in rule else None
    gate = (normal(4), normal(4, *by_row, seed=1)) if "gate_activation" in attributes else (None, None)
    inputs = q, k, v, offsets, decay, beta, normal(batch, 4, 6, 8) if batch else None, *gate, *more
    return ms("GatedDeltaNet", *inputs, outputs=2 + bool(more), **attributes)


@table(
    *(delta_net(update_rule=rule) for rule in RULES),
    delta_net((2, 3), gate_activation="softplus", beta_activation="sigmoid", qk_l2_norm=1, scale=0.5),
    delta_net((2, 1), by_key=True, gate_activation="kda", gate_lower_bound=-2.0),
    delta_net(by_key=True, gate_activation="qwen", is_packed=True),
    delta_net((2, 3), is_packed=True, gate_activation="sigmoid"),
    delta_net(batch=3, offsets=OFFSETS, qk_l2_norm=1),
    delta_net(batch=0, offsets=OFFSETS, by_key=True),
    *(delta_net(more=[int32([3, 4])], state_update_capacity=3, update_rule=rule) for rule in RULES),
    delta_net(more=[int32([2, 2]), int32([1])], state_update_capacity=2, by_key=True),
    delta_net(more=[int32([2, 2]), int32([0])], state_update_capacity=2),
    delta_net(batch=0, offsets=OFFSETS, more=[int32([1, 1, 1])], state_update_capacity=1),
)
def test_gated_delta_net(case):
    check_layer(case, native=case.inputs[3] is None and case.outputs == 2)


def test_gated_delta_net_keeps_a_float32_state_beside_halves():
    case, (y, state) = narrowed(
        delta_net(gate_activation="softplus", qk_l2_norm=1), np.float16, but=(6, 7, 8)
    )
    check_layer(case, expected=[y.astype(np.float16), state])


def changed(case, position, value):
    case.inputs[position] = value
    return case


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (attention("sideways"), "update_rule"),
        (changed(attention(), 4, None), "needs the input decay"),
        (changed(attention(), 3, normal(1, 2, 8, 20)), "past state"),
        (changed(attention(), 4, normal(2, 5, 6)), "decay has shape"),
        (changed(attention(), 5, normal(2, 1, 2)), "beta has shape"),
        (attention(heads=(3, 2, 2)), "whole groups"),
        (attention(attributes={"state_window": 9}), "state_window"),
        (convolution(ndim=2), "ndim"),
        (convolution(activation="relu"), "activation"),
        (changed(convolution(), 3, normal(2, 37, 2)), "past state"),
        (changed(convolution(), 1, normal(1, 1, 4)), "weight"),
        (delta_net(batch=0), "initial_state"),
        (delta_net(state_update_capacity=2), "capture_count"),
        (delta_net(batch=3, offsets=int32([0, 1, 6, 7])), "(?i)reshape"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(sonnx_q.SonnxError, match=message):
        case.run()


@pytest.mark.parametrize("case", [attention(), convolution()], ids=str)
def test_sizes_that_only_the_run_shows(case):
    model, feed = case.model()
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim if value.name != "x1" or case.op_type[0] == "L" else ():
            dim.Clear()
    rep = sonnx_q.prepare(model)
    for actual, expected in zip(rep.run(feed), run_onnxruntime(model, feed), strict=True):
        assert_near(actual, expected)
    with pytest.raises(sonnx_q.SonnxError):
        rep.run(feed | {"x3": feed["x3"][:1]})
