import ml_dtypes
import numpy as np
import pytest

import sonnx_q
from tests.ops.cases import codes, floats, ints, normal, positive, table
from tests.ops.contrib.oracle import (
    assert_close,
    check,
    check_error,
    errors,
    expected_of,
    halved,
    int32,
    ms,
    results_of,
    without_sizes,
)
from tests.runtime.plans import python_steps

COS, SIN = np.cos(normal(64, 8)), np.sin(normal(64, 8))
ROTARY = {"cos": COS, "sin": SIN, "do_rotary": 1}
OPTIONAL = ("cos", "sin", "places", "bias", "sink", "k_scale", "v_scale", "q_norm", "k_norm", "unpadded")
SCALES = (12, 13)


def grouped(tokens, past, lengths, total=None, keys=None, size=16, packed=False, seed=0, outputs=3, **more):
    """Four heads on two of keys. `past` is a number of rows, or the caches themselves."""
    batch, keys = len(lengths), tokens if keys is None else keys
    shapes = (tokens, 4 * size), (keys, 2 * size), (keys, 2 * size)
    qkv = [normal(batch, *shape, seed=3 * seed + i) for i, shape in enumerate(shapes)]
    qkv = [np.concatenate(qkv, -1), None, None] if packed else qkv
    if not isinstance(past, list):
        past = [None if past is None else normal(batch, 2, past, size, seed=i) for i in range(2)]
    optional = [more.pop(name, None) for name in OPTIONAL]
    while optional and optional[-1] is None:
        optional.pop()
    inputs = *qkv, *past, int32(lengths) - 1, int32(total or max(lengths)), *optional
    return ms("GroupQueryAttention", *inputs, outputs=outputs, **{"num_heads": 4, "kv_num_heads": 2} | more)


def quantized(bits, kind, batch, rows):
    shape = (1,) if kind == "PER_TENSOR" else (1, 2, 1, 16)
    step = positive(*shape) * np.float32(2.0 ** (2 - bits))
    past = [codes(np.int8 if bits == 8 else np.uint8, batch, 2, rows, 2 * bits, seed=i) for i in range(2)]
    kinds = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    return {"past": past, "k_scale": step, "v_scale": step * np.float32(0.7), **kinds}


def left_padding(tokens, padding):
    return np.broadcast_to(np.where(np.arange(tokens) < padding, -np.inf, 0), (1, 1, tokens, tokens)).astype(
        "f"
    )


PLAIN = (
    grouped(4, None, [4, 4]),
    grouped(4, 0, [4, 2]),
    grouped(4, 0, [4], packed=True, local_window_size=2, **ROTARY),
    grouped(3, 0, [3, 2], causal=0),
    grouped(2, 3, [5], causal=0, softcap=-1.0),
    grouped(3, 9, [3, 3], **ROTARY),
    grouped(3, 9, [7], cos=COS, sin=SIN),
    grouped(2, 3, [5], size=32, **ROTARY),
    grouped(1, 5, [6, 6], rotary_interleaved=1, softcap=1.5, **ROTARY),
    grouped(1, 9, [6, 3], places=ints([7], [1]), smooth_softmax=1, **ROTARY),
    grouped(3, 0, [3, 3], places=ints([2, 7, 1], [5, 5, 0]), **ROTARY),
    grouped(3, 2, [5], places=ints([2, 7, 1, 9]), **ROTARY),
    grouped(3, 4, [7], bias=normal(1, 4, 3, 7), sink=normal(4), scale=0.3),
    grouped(1, 4, [5, 2], bias=normal(2, 1, 1, 5)),
    grouped(2, 4, [6], k_scale=floats(2), v_scale=floats(2)),
)
SHARED = (
    grouped(1, 6, [6, 6], keys=0),
    grouped(1, 9, [6, 2], keys=0, local_window_size=3, **ROTARY),
    grouped(4, 4, [4, 3], keys=0, **ROTARY),
    grouped(4, 9, [4], keys=0, sink=normal(4)),
    grouped(3, 9, [7], keys=0, places=ints([2, 7, 1]), bias=normal(1, 1, 3, 7), **ROTARY),
)
WINDOWED = (
    grouped(3, 4, [3], local_window_size=4, sliding_window_cache=1),
    grouped(1, 5, [2, 9, 6], local_window_size=3, sliding_window_cache=1, bias=normal(1, 4, 1, 9), **ROTARY),
    grouped(9, 4, [20], local_window_size=3, sliding_window_cache=1, packed=True, bias=normal(1, 1, 9, 20)),
)
QUANTIZED = (
    *(
        grouped(tokens, lengths=lengths, **quantized(bits, kind, len(lengths), rows), **more)
        for bits in (4, 8)
        for kind, tokens, rows, lengths, more in [
            ("PER_TENSOR", 3, 0, [3, 3], {}),
            ("PER_CHANNEL", 1, 7, [5, 2], {"softcap": 2.0}),
            ("PER_CHANNEL", 2, 5, [5], {"keys": 0, **ROTARY}),
        ]
    ),
)
OTHERS = (
    grouped(4, None, [4], bias=left_padding(4, 2)),
    grouped(4, 0, [4], bias=left_padding(4, 2), sink=normal(4)),
    grouped(2, 3, [5], local_window_size=0),
    *(
        grouped(
            3, 4, [7], outputs=4, qk_output=stage, local_window_size=2, softcap=2.0, bias=normal(1, 1, 3, 7)
        )
        for stage in (1, 2)
    ),
    grouped(1, 8, [7, 3], outputs=4, qk_output=1),
)


@table(*PLAIN, *SHARED, *QUANTIZED, *OTHERS)
def test_matches_onnxruntime(case):
    check(case)


@table(*(halved(case, SCALES) for case in (*PLAIN[2::3], *SHARED[1:3], *QUANTIZED[1::3], OTHERS[3])))
def test_float16(case):
    check(case)


@table(*PLAIN, *SHARED, *WINDOWED, *QUANTIZED)
def test_no_step_runs_in_python(case):
    model, feed = case.model()
    assert python_steps(without_sizes(model), feed) == []


def resident(length, capacity, window):
    gap = capacity - window + 1
    return length if length <= capacity else length - gap * -(-(length - capacity) // gap)


def in_use(case, outputs):
    """The outputs with zeros where the schema leaves them open: padded queries, and rows past the last."""
    y, *caches = (np.array(x) for x in outputs)
    for b, length in enumerate(case.inputs[5] + 1):
        if case.attributes.get("sliding_window_cache"):
            length = resident(length, caches[0].shape[2], case.attributes["local_window_size"])
        caches[0][b, :, length:] = caches[1][b, :, length:] = 0
        if len(case.inputs) > 16:
            y[b, case.inputs[16][b] :] = 0
    return y, *caches


@table(
    *WINDOWED,
    halved(WINDOWED[1]),
    grouped(3, 9, [5, 3, 2], 9, unpadded=int32([2, 3, 0]), local_window_size=3, **ROTARY),
    grouped(3, 3, [2], 3, unpadded=int32([2]), places=ints([4, 1, 0]), **ROTARY),
    grouped(1, 5, [4, 4], 5, unpadded=int32([0, 1])),
    grouped(4, 5, [9, 2, 7], 12, unpadded=int32([3, 2, 0]), local_window_size=4, sliding_window_cache=1),
)
def test_matches_onnxruntime_in_the_rows_that_are_in_use(case):
    expected = in_use(case, expected_of(case))
    for way, actual in results_of(case):
        assert_close(in_use(case, actual), expected, note=way)


@pytest.mark.parametrize(
    ("capacity", "window", "bits"), [(4, 4, 0), (7, 4, 0), (5, 1, 0), (6, 5, 8), (4, 2, 8)]
)
def test_a_sliding_window_over_many_steps(capacity, window, bits):
    """Each side goes on from its own caches, which start out full of noise."""
    form = quantized(bits, "PER_CHANNEL", 1, capacity) if bits else {**ROTARY}
    ours = theirs = form.pop("past", None) or [normal(1, 2, capacity, 16)] * 2
    form |= {"local_window_size": window, "sliding_window_cache": 1}
    rep, length = sonnx_q.prepare(without_sizes(grouped(1, ours, [1], **form).model()[0])), 0
    for step, tokens in enumerate([2, *[1] * 12, 3, 11, 1, 4, 2, 1, 1, 5]):
        length += tokens
        actual = rep.run(grouped(tokens, ours, [length], seed=step, **form).model()[1])
        case = grouped(tokens, theirs, [length], seed=step, **form)
        expected = expected_of(case)
        assert_close(actual, in_use(case, expected), note=f"at step {step}")
        ours, theirs = list(actual[1:]), list(expected[1:])


def test_the_norms_of_queries_and_keys():
    """ONNX Runtime has them only on a GPU, so it is given the normalized heads."""
    gains, epsilons = (positive(16), normal(16)), (0.5, 0.1)
    case = grouped(
        2, 3, [5], q_norm=gains[0], k_norm=gains[1], qk_norm_epsilon=0.5, k_norm_epsilon=0.1, **ROTARY
    )
    plain = grouped(2, 3, [5], **ROTARY)
    for i in (0, 1):
        x = plain.inputs[i].reshape(1, 2, -1, 16)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilons[i]) * gains[i]
        plain.inputs[i] = x.reshape(1, 2, -1)
    check(case, expected_of(plain))


def test_a_float8_cache():
    """ONNX Runtime has it only on a GPU, so it is given the values that the codes stand for."""
    fp8, step = ml_dtypes.float8_e4m3fn, np.float32(2**-8)
    plain = grouped(2, 3, [5])
    stored = [np.clip(x / step, -448, 448).astype(fp8) for x in plain.inputs[1:5]]
    form = quantized(8, "PER_TENSOR", 1, 3) | {"past": stored[2:], "k_scale": step, "v_scale": step}
    case = grouped(2, lengths=[5], **form)
    plain.inputs[1:5] = (x.astype(np.float32) * step for x in stored)
    y, *caches = expected_of(plain)
    check(case, [y, *((x / step).astype(fp8) for x in caches)])


@errors(
    (
        grouped(1, 3, [2], local_window_size=4, sliding_window_cache=1),
        r"at least local_window_size \(4\)",
    ),
    (grouped(1, 0, [1], local_window_size=1, sliding_window_cache=1), "at least local_window_size"),
    (grouped(1, 3, [2], sliding_window_cache=1), "local_window_size above 0"),
    (grouped(1, None, [1], local_window_size=2, sliding_window_cache=1), "needs past_key"),
    (grouped(1, 3, [2], keys=0, local_window_size=2, sliding_window_cache=1), "cannot be shared"),
    (grouped(1, 3, [4], keys=0), "more than the past and the new keys hold"),
    (grouped(1, None, [4]), "there is none"),
    (grouped(1, 3, [4], causal=0, local_window_size=2), "need causal"),
    (grouped(2, 9, [4], unpadded=int32([3])), "query_seqlens must be"),
    (grouped(1, 3, [4], q_norm=normal(16)), "must both be given"),
    (grouped(1, 3, [4], kv_num_heads=3), "multiple of kv_num_heads"),
    (grouped(1, 3, [4], do_rotary=1), "needs cos_cache"),
    (grouped(1, 3, [4], k_quant_type="PER_TENSOR"), "needs k_scale"),
    (grouped(1, lengths=[4], **quantized(8, "PER_TOKEN", 1, 3)), "k_quant_type is 'PER_TOKEN'"),
    (grouped(1, lengths=[4], **quantized(8, "PER_TENSOR", 1, 3) | {"past": 3}), "cache of 8 bits is"),
    (grouped(1, quantized(8, "PER_TENSOR", 1, 3)["past"], [4]), "the cache is int8"),
)
def test_bad_input(case, message):
    check_error(case, message)
