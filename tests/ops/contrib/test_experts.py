"""MoE and QMoE, against ONNX Runtime and, for what its CPU kernels lack, against a loop over the tokens."""

import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest

import sonnx_q
from tests.ops.cases import codes, floats, normal, positive, table
from tests.ops.contrib.layers import assert_near, check_layer, sigmoid
from tests.ops.contrib.oracle import ms, with_weights
from tests.runtime.plans import kernels_of

E, H, INNER = 5, 64, 96
X, LOGITS = normal(2, 9, H), normal(18, E)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
GPT_OSS = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}
FED = (0, 1, 14)


def shapes(fused):
    return (E, INNER * (1 + fused), H), (E, H, INNER)


def by_token(x, logits, layers, k, activation, shares=None):
    """`layers` are weights and biases. `activation` is given the results of all but the second."""
    y = np.zeros((len(logits), H))
    for t, row in enumerate(x.reshape(-1, H).astype(np.float64)):
        chosen = np.argsort(-logits[t].astype(np.float64))[:k]
        mix = np.exp(logits[t, chosen].astype(np.float64))
        for e, share in zip(chosen, shares(logits[t], chosen) if shares else mix / mix.sum(), strict=True):
            first, (w, b), *third = (
                (w[e].astype(np.float64), 0 if b is None else b[e].astype(np.float64)) for w, b in layers
            )
            y[t] += share * (w @ activation(*(v @ row + c for v, c in (first, *third))) + b)
    return [y.reshape(x.shape).astype(x.dtype)]


def swiglu(both):
    return both[::2] * sigmoid(both[::2]) * both[1::2]


def gelu(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def float_layers(fused, dtype=np.float32):
    return [((normal(*s) / 8).astype(dtype), normal(*s[:2], dtype=dtype)) for s in shapes(fused)]


def moe(x=X, logits=LOGITS, layers=None, **attributes):
    layers = layers or float_layers("swiglu_fusion" in attributes, x.dtype)
    return ms("MoE", x, logits, *(each for layer in layers for each in layer), **attributes)


def packed(numbers, bits):
    """Rows of codes as streams of bits, the least significant first."""
    stream = numbers.astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8) & 1
    return np.packbits(stream.reshape(*numbers.shape[:-1], -1), -1, "little")


def quantized(shape, bits, block, has_zeros, dtype):
    """The stored weights, scales and zero points, and the floats that they stand for."""
    numbers, blocks = codes(np.uint8, *shape) >> 8 - bits, (*shape[:2], shape[2] // (block or shape[2]))
    scales = (positive(*blocks) / 2 ** (bits + 2)).astype(dtype)
    zeros = codes(np.uint8, *blocks, seed=1) >> 8 - bits if has_zeros else np.full(blocks, 2 ** (bits - 1))
    values = (numbers.reshape(*blocks, -1) - zeros[..., None].astype(float)) * scales[..., None].astype(float)
    scales, zeros = (scales, zeros) if block else (scales[..., 0], zeros[..., 0])
    return packed(numbers, bits), scales, packed(zeros, bits) if has_zeros else None, values.reshape(shape)


def qmoe(bits=4, block=32, has_zeros=False, x=X, logits=LOGITS, router_weights=None, **attributes):
    """The node, and its layers in floats."""
    attributes = ({} if "activation_type" in attributes else SWIGLU) | {"k": 2} | attributes
    sizes, widths = (
        shapes("swiglu_fusion" in attributes),
        (bits, attributes.get("fc2_expert_weight_bits", bits)),
    )
    (w1, s1, z1, v1), (w2, s2, z2, v2) = (
        quantized(shape, width, block, has_zeros, x.dtype) for shape, width in zip(sizes, widths, strict=True)
    )
    b1, b2 = (normal(*shape[:2], dtype=x.dtype) for shape in sizes)
    attributes |= {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    inputs = x, logits.astype(x.dtype), w1, s1, b1, w2, s2, b2, None, None, None, z1, z2, None, router_weights
    return ms("QMoE", *inputs, **attributes), [(v1, b1), (v2, b2)]


@table(
    moe(),
    *(moe(k=2, activation_type=name) for name in ("gelu", "silu", "identity")),
    moe(k=3, normalize_routing_weights=1, **SWIGLU),
    moe(k=E, **GPT_OSS),
    moe(X[0, :1], LOGITS[:1], k=2, **GPT_OSS),
    moe(X, np.zeros_like(LOGITS), k=2),
    moe(layers=[(w, None) for w, _ in float_layers(False)], k=2),
    moe(layers=[(w.reshape(E, *w.shape[:0:-1]), b) for w, b in float_layers(False)], k=2),
)
def test_moe_as_onnxruntime_has_it(case, isa):
    assert "grouped_gemm float32" in check_layer(case, FED)


@table(
    *(qmoe(4, block, has_zeros)[0] for block in (0, 16, 32) for has_zeros in (False, True)),
    qmoe(8, 0)[0],
    qmoe(8, 0, True)[0],
    qmoe(2, 32)[0],
    qmoe(**GPT_OSS, normalize_routing_weights=1)[0],
    qmoe(activation_type="silu")[0],
    qmoe(x=X[0, :1], logits=LOGITS[:1])[0],
    qmoe(x=X.astype(np.float16))[0],
    qmoe(router_weights=positive(18, E))[0],
    qmoe(router_weights=positive(18, E), normalize_routing_weights=1)[0],
)
def test_qmoe_as_onnxruntime_has_it(case, isa):
    check_layer(case, FED)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("bits", "block", "has_zeros", "options"),
    [
        (8, 32, False, {}),
        (8, 16, True, {}),
        (3, 32, True, {"weights_prepacked": 0}),
        (2, 0, True, {"fc2_expert_weight_bits": 8}),
        (4, 32, False, {"accuracy_level": 4}),
    ],
)
def test_integer_experts_meet_unrounded_activations(bits, block, has_zeros, options, dtype):
    case, layers = qmoe(bits, block, has_zeros, X.astype(dtype), **options)
    check_layer(case, FED, by_token(*case.inputs[:2], layers, 2, swiglu))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("name", "fusion", "options", "activation"),
    [
        ("relu2", None, {}, lambda x: np.maximum(x, 0) ** 2),
        ("silu", 0, {}, lambda gate, up: gate * sigmoid(gate) * up),
        ("swiglu", 0, {"activation_beta": 0.5}, lambda gate, up: gate * sigmoid(gate) * (up + 0.5)),
        ("swiglu", 2, {}, lambda x: x[:INNER] * sigmoid(x[:INNER]) * x[INNER:]),
        ("geglu", 1, {"swiglu_limit": 0.1}, lambda x: gelu(x[::2]) * x[1::2]),
        ("geglu", 2, {}, lambda x: gelu(x[:INNER]) * x[INNER:]),
        (
            "swiglu",
            1,
            {"swiglu_limit": 0.5, "swiglu_limit_after_activation": 1},
            lambda x: np.minimum(x[::2] * sigmoid(x[::2]), 0.5) * np.clip(x[1::2], -0.5, 0.5),
        ),
    ],
)
def test_the_other_activations(name, fusion, options, activation, dtype):
    layers, x, logits = float_layers(bool(fusion), dtype), X.astype(dtype), LOGITS.astype(dtype)
    layers += [(layers[0][0][::-1], normal(E, INNER, dtype=dtype, seed=3))] * (fusion == 0)
    options = options | {
        "activation_type": name,
        "swiglu_fusion": fusion or 0,
        "normalize_routing_weights": 1,
    }
    check_layer(moe(x, logits, layers, k=2, **options), FED, by_token(x, logits, layers, 2, activation))


def test_phi_moe_has_three_quantized_layers_and_the_sparse_mixer():
    def shares(logits, chosen):
        for place, expert in enumerate(chosen):
            is_near = (logits[expert] - logits) / np.maximum(abs(logits), logits[expert]) <= 0.02
            is_near[chosen[:place]] = False
            yield np.exp(logits[expert]) / np.exp(logits[is_near]).sum()

    case, layers = qmoe(activation_type="silu", logits=3 + LOGITS / 20, use_sparse_mixer=1)
    weights, scales, zeros, values = quantized((E, INNER, H), 4, 32, True, np.float32)
    case.inputs[8:11], case.inputs[13] = (weights, scales, layers[0][1][::-1]), zeros
    layers.append((values, case.inputs[10]))
    check_layer(case, FED, by_token(*case.inputs[:2], layers, 2, lambda a, b: a * sigmoid(a) * b, shares))


def with_global_scales(stored, **attributes):
    (w1, s1, g1), (w2, s2, g2) = stored
    return ms("QMoE", X, LOGITS, w1, s1, None, w2, s2, *[None] * 8, g1, g2, k=2, **SWIGLU, **attributes)


@pytest.mark.parametrize(
    ("kind", "layout", "prepacked"),
    [("fp4", "n", -1), ("fp4", "k", -1), ("wfp4afp8", "n", -1), ("nvfp4", "n", 0), ("nvfp4", "k as n", 1)],
)
def test_fp4_experts(kind, layout, prepacked, isa):
    block, dtype = (16, ml_dtypes.float8_e4m3fn) if kind == "nvfp4" else (32, ml_dtypes.float8_e8m0fnu)
    stored, layers = [], []
    for count, n, k in shapes(True):
        numbers, scales = codes(np.uint8, count, n, k) >> 4, positive(count, n, k // block).astype(dtype)
        weights = packed(numbers.swapaxes(1, 2) if layout == "n" else numbers, 4)
        stored.append(
            (weights if layout == "k" else weights.reshape(count, k, -1), scales, positive(count) / 32)
        )
        values = floats(0, 0.5, 1, 1.5, 2, 3, 4, 6)[numbers & 7] * np.where(numbers & 8, -1, 1)
        layers.append((values * scales.astype(float).repeat(block, 2) * stored[-1][2][:, None, None], None))
    case = with_global_scales(stored, quant_type=kind, weights_prepacked=prepacked)
    assert "grouped_gemm float4_e2m1fn" in check_layer(case, FED, by_token(X, LOGITS, layers, 2, swiglu))


@pytest.mark.parametrize("block", [0, 40, 128])
def test_fp8_experts(block):
    stored, layers = [], []
    for count, n, k in shapes(True):
        weights, side = normal(count, n, k).astype(ml_dtypes.float8_e4m3fn), block or 1000
        scales = positive(count, -(-n // side), -(-k // side)) / 8
        stored.append((weights, scales, None) if block else (weights, None, scales.ravel()))
        layers.append((weights.astype(float) * scales.repeat(side, 1)[:, :n].repeat(side, 2)[..., :k], None))
    case = with_global_scales(stored, quant_type="fp8", block_size=block)
    check_layer(case, FED, by_token(X, LOGITS, layers, 2, swiglu))


def test_weights_that_are_fed_and_no_tokens():
    check_layer(qmoe(has_zeros=True)[0], native=False)
    check_layer(qmoe(x=X[:, :0], logits=LOGITS[:0])[0], FED, [X[:, :0]])


@pytest.mark.parametrize("block", [0, 16, 32])
@pytest.mark.parametrize(("bits", "stored"), [(2, "uint4"), (4, "uint4"), (8, "int8")])
def test_fast_rounds_the_activations(bits, stored, block, isa):
    case, layers = qmoe(bits, block, True)
    model, feed = with_weights(case, (0, 1))
    rep = sonnx_q.prepare(model, precision="fast")
    assert kernels_of(rep, feed).count(f"grouped_gemm {stored} x int8") == 3
    assert_near(rep.run(feed)[0], by_token(X, LOGITS, layers, 2, swiglu)[0], 2e-2)


def test_threads_do_not_change_the_result():
    model, feed = with_weights(qmoe(x=normal(700, H), logits=normal(700, E))[0], (0, 1))
    one, three = (sonnx_q.prepare(model, threads=n).run(feed)[0] for n in (1, 3))
    np.testing.assert_array_equal(one, three)


def test_loading_holds_one_stored_tensor_and_less_than_as_much_beside_it(tmp_path):
    weights, scales = codes(np.uint8, 32, 512, 256), positive(32, 512, 16)
    case = ms("QMoE", normal(1, 512), normal(1, 32), weights, scales, None, weights, scales, block_size=32)
    model, feed = with_weights(case, (0, 1))
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True)
    tracemalloc.start()
    try:
        sonnx_q.prepare(path).run(feed)
        assert tracemalloc.get_traced_memory()[1] - weights.nbytes < weights.nbytes
    finally:
        tracemalloc.stop()


def changed(case, position, value):
    case.inputs += [None] * (position + 1 - len(case.inputs))
    case.inputs[position] = value
    return case


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (moe(k=6), "k is 6"),
        (moe(activation_type="tanh"), "activation_type"),
        (moe(activation_type="swiglu"), "swiglu_fusion"),
        (moe(use_sparse_mixer=1), "sparse mixer"),
        (moe(logits=normal(18, 4)), "router_probs"),
        (moe(logits=normal(9, E)), "(?i)reshape"),
        (changed(moe(), 3, normal(E, 1)), "fc1_experts_bias"),
        (changed(qmoe()[0], 3, positive(E, 2 * INNER, 4)), "fc1_scales"),
        (changed(qmoe()[0], 6, None), "fc2_scales"),
        (changed(qmoe()[0], 12, codes(np.uint8, E, H, 3)), "fc2_zero_points"),
        (changed(qmoe()[0], 17, floats(1)), "activation scales"),
        (changed(qmoe()[0], 12, normal(E, H, 2)), "expected uint8"),
        (changed(moe(), 2, codes(np.uint8, E, INNER, H)), "expected floats"),
        (qmoe(weights_prepacked=1)[0], "prepacked"),
        (changed(qmoe()[0], 2, codes(np.uint8, E, H, INNER)), "prepacked"),
        (qmoe(quant_type="fp8")[0], "expected float8"),
        (qmoe(quant_type="fp4")[0], "global scale"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(sonnx_q.SonnxError, match=message):
        sonnx_q.run_model(*with_weights(case, (0, 1)))


@table(
    ms("MoEGroupRouter", normal(2, 3, 16), normal(16) / 4, top_k=3),
    ms(
        "MoEGroupRouter",
        normal(7, 16),
        normal(16) / 4,
        top_k=3,
        n_group=4,
        topk_group=2,
        router_sentinel=-9.0,
    ),
    ms("MoEGroupRouter", normal(7, 8, dtype=np.float16), normal(8), top_k=2, n_group=4, group_topk=3),
)
def test_the_group_router(case):
    check_layer(case, [0], error=1e-6 if case.inputs[0].dtype == np.float32 else 1e-7)


def test_the_group_router_gives_all_scores_of_a_projection():
    x, bias, weight = normal(3, 256), normal(8), normal(8, 256) / 16
    model, feed = ms("MoEGroupRouter", x, bias, weight, top_k=2, outputs=3).model()
    model.graph.node[0].output[0] = ""
    del model.graph.output[0]
    scores, shares = sonnx_q.run_model(model, feed)
    assert_near(shares, sigmoid(x @ weight.T))
    assert_near(scores, sigmoid(x @ weight.T) + bias)
