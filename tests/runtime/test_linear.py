import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import sonnx_q
from tests.ops.cases import codes, ints, normal, positive
from tests.runtime.plans import FLOAT_TYPES, by_definition, check, graph, kernels_of

pytestmark = pytest.mark.usefixtures("isa")
E2M1, E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn
SHAPES = [(1, 64, 64), (2, 40, 7), (7, 200, 130), (53, 300, 17), (301, 33, 70)]


def narrow(dtype, *shape, seed=0):
    bits = np.random.default_rng([seed, *shape]).integers(0, 256, shape, np.uint8)
    width = (ml_dtypes.finfo if dtype in (E2M1, E4M3) else ml_dtypes.iinfo)(dtype).bits
    bits = np.where(bits & 0x7F == 0x7F, 3, bits) if dtype == E4M3 else bits & (2**width - 1)
    return bits.astype(np.uint8).view(dtype)


def nvfp4(rows, depth):
    scales = (positive(rows, -(-depth // 16)) * 40).astype(E4M3)
    return {"c": narrow(E2M1, rows, depth), "s8": scales, "g": np.float32(0.003)}


TWO_DQ = """
    s = DequantizeLinear(s8, g)
    d = DequantizeLinear <axis = -1, block_size = 16> (c, s)
"""


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(st.integers(0, 130), st.integers(1, 700), st.integers(1, 150), st.sampled_from(FLOAT_TYPES))
def test_float_weights_of_any_size(rows, depth, columns, dtype):
    feed, weights = {"x": normal(rows, depth, dtype=dtype)}, {"w": normal(depth, columns, dtype=dtype)}
    check("y = MatMul(x, w)", feed, weights, [f"linear {np.dtype(dtype)}"])


@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("bias", [(9,), (1, 9), (), (5, 9), (5, 1)])
def test_gemm(trans_a, trans_b, bias):
    feed = {"x": normal(*(5, 11)[:: 1 - 2 * trans_a])}
    weights = {"w": normal(*(11, 9)[:: 1 - 2 * trans_b]), "c": normal(*bias)}
    text = f"y = Gemm <transA = {trans_a}, transB = {trans_b}, alpha = 0.5, beta = 2.0> (x, w, c)"
    check(text, feed, weights)
    check(text, feed | weights)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((2, 1, 30, 70), (3, 70, 90)),
        ((3, 0), (0, 4)),
        ((40, 9), (9, 64)),
    ],
)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_two_run_time_operands(a, b, dtype):
    check(
        "y = MatMul(a, b)",
        {"a": normal(*a, dtype=dtype), "b": normal(*b, dtype=dtype, seed=1)},
        None,
        ["matmul"],
    )


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
@pytest.mark.parametrize(
    "reader",
    [
        "y = Gemm <transB = 1> (x, d)",
        "w = Transpose(d) \n y = MatMul(x, w)",
        "w = Cast <to = 1> (d) \n y = Gemm <transB = 1> (x, w)",
    ],
)
def test_nvfp4_stays_packed(rows, depth, columns, reader):
    check(TWO_DQ + reader, {"x": normal(rows, depth)}, nvfp4(columns, depth), ["linear float4_e2m1fn"])


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("to", [10, 16])
def test_a_cast_rounds_each_weight(rows, to):
    """One-hot rows give the weights themselves, so no error of summation hides a missed rounding."""
    text = TWO_DQ + f"h = Cast <to = {to}> (d) \n w = Cast <to = 1> (h) \n y = Gemm <transB = 1> (x, w)"
    feed = {"x": np.eye(rows, 32, dtype=np.float32)}
    rep = check(text, feed, nvfp4(20, 32), ["linear float4_e2m1fn"])
    np.testing.assert_array_equal(rep.run(feed)[0], by_definition(graph(text, feed, nvfp4(20, 32)), feed)[0])


@pytest.mark.parametrize("rows", [1, 9])
def test_blocks_behind_a_reshape(rows):
    weights = nvfp4(12 * 4, 16) | {"shape": ints(12, 64)}
    text = TWO_DQ + "w = Reshape(d, shape) \n y = Gemm <transB = 1> (x, w)"
    check(text, {"x": normal(rows, 64)}, weights, ["linear float4_e2m1fn"])


@pytest.mark.parametrize(("rows", "columns", "depth"), [*SHAPES, (0, 16, 3), (5, 40, 600)])
@pytest.mark.parametrize("reader", ["y = MatMul(x, d)", "y = Gemm(x, d)"])
def test_blocks_across_the_columns_stay_packed(reader, rows, columns, depth):
    feed = {"x": normal(rows, depth)}
    check(TWO_DQ + reader, feed, nvfp4(depth, columns), ["transposed_linear float4_e2m1fn"])


@pytest.mark.parametrize("block", [0, 8, 48, 256])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize("wide", FLOAT_TYPES)
def test_the_backward_product_of_integers_on_any_number_of_threads(block, dtype, wide):
    blocks = (-(-300 // block), 270) if block else (270,)
    weights = {
        "c": narrow(dtype, 300, 270),
        "s": normal(*blocks, dtype=wide),
        "z": narrow(dtype, *blocks, seed=1),
    }
    text = f"""d = DequantizeLinear <axis = {int(not block)}, block_size = {block}> (c, s, z)
        w = Transpose(d) \n y = MatMul(x, w)"""
    feed = {"x": normal(2, 7, 270, dtype=wide)}
    rep = check(text, feed, weights, [f"transposed_linear {np.dtype(dtype)}"])
    alone = sonnx_q.prepare(graph(text, feed, weights), threads=1)
    np.testing.assert_array_equal(alone.run(feed)[0], rep.run(feed)[0])


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("columns", [160, 200])
@pytest.mark.parametrize("kind", ["int4", "int8", "rounded", "e4m3", "nvfp4", "float16", "float32", "bytes"])
def test_threads_that_cut_a_single_row_inside_its_panels_change_no_bit(kind, columns, precision):
    depth, wide = 2304, np.float16 if "16" in kind or kind == "rounded" else np.float32
    dtype = {"int8": np.int8, "bytes": np.int8, "e4m3": E4M3}.get(kind, ml_dtypes.int4)
    feed, blocks = {"x": normal(1, depth, dtype=wide)}, (depth // 32, columns)
    weights = {"c": narrow(dtype, depth, columns), "s": normal(*blocks, dtype=wide)}
    weights["z"] = np.zeros(blocks, dtype) if kind == "e4m3" else narrow(dtype, *blocks, seed=1)
    text = "w = DequantizeLinear <axis = 0, block_size = 32> (c, s, z) \n y = MatMul(x, w)"
    if kind == "nvfp4":
        text, weights = TWO_DQ + "y = Gemm <transB = 1> (x, d)", nvfp4(columns, depth)
    elif kind == "bytes":
        text, feed = "y = MatMulInteger(x, c)", {"x": narrow(np.uint8, 1, depth)}
    elif kind.startswith("float"):
        text, weights = "y = MatMul(x, w)", {"w": normal(depth, columns, dtype=wide)}
    model = graph(text, feed, weights)
    alone, *shared = (sonnx_q.prepare(model, threads=n, precision=precision).run(feed)[0] for n in (1, 5, 16))
    np.testing.assert_array_equal(shared, [alone, alone])


def test_blocks_of_fewer_than_eight_are_decoded_in_each_run():
    text = "w = DequantizeLinear <block_size = 4> (c, s) \n y = MatMul(x, w)"
    weights = {"c": narrow(ml_dtypes.int4, 20, 32), "s": normal(20, 8)}
    rep = check(text, {"x": normal(3, 20)}, weights, ["spread", "map", "matmul"])
    assert "blocks along an axis" in rep.profile([normal(3, 20)])[-1].note


def test_4_bit_weights_on_the_left_are_decoded_in_each_run():
    check(TWO_DQ + "y = MatMul(d, x)", {"x": normal(32, 3)}, nvfp4(20, 32), ["spread", "map", "matmul"])


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES[1:4])
@pytest.mark.parametrize("block", [8, 48, 256])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.uint2, np.int8, np.uint8])
def test_blocked_integers_with_zero_points(rows, depth, columns, block, dtype):
    blocks = (-(-depth // block), columns)
    weights = {"c": narrow(dtype, depth, columns), "s": normal(*blocks), "z": narrow(dtype, *blocks, seed=1)}
    text = f"w = DequantizeLinear <axis = 0, block_size = {block}> (c, s, z) \n y = MatMul(x, w)"
    [kernel] = kernels_of(check(text, {"x": normal(rows, depth)}, weights), [normal(rows, depth)])
    assert kernel.startswith("linear")
    assert "int" in kernel


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("scale", [(), (30,)])
@pytest.mark.parametrize("dtype", [E4M3, np.int8, ml_dtypes.int4])
@pytest.mark.parametrize("wide", FLOAT_TYPES)
def test_scales_by_tensor_and_by_column(rows, scale, dtype, wide):
    weights = {"c": narrow(dtype, 100, 30), "s": (positive(*scale) / 99).astype(wide)}
    text = "w = DequantizeLinear(c, s) \n y = MatMul(x, w)"
    check(text, {"x": normal(rows, 100, dtype=wide)}, weights, [f"linear {np.dtype(dtype)}"])


def test_mxfp4():
    scales = (codes(np.uint8, 24, 2) % 9 + 120).view(ml_dtypes.float8_e8m0fnu)
    text = "w = DequantizeLinear <block_size = 32, output_dtype = 1> (c, s) \n y = Gemm <transB = 1> (x, w)"
    check(text, {"x": normal(3, 64)}, {"c": narrow(E2M1, 24, 64), "s": scales}, ["linear float4_e2m1fn"])


@pytest.mark.parametrize("rows", [1, 7, 33])
@pytest.mark.parametrize(
    ("dtype", "block"),
    [(E2M1, 16), (ml_dtypes.int4, 32), (ml_dtypes.uint4, 128), (np.int8, 16), (np.uint8, 64), (np.int8, 256)],
)
def test_fast_is_exact_on_activations_that_int8_holds(rows, dtype, block):
    x = codes(np.int8, rows, 256).clip(-127).astype(np.float32)
    x[:, ::16] = 127
    weights = {"c": narrow(dtype, 256, 70), "s": positive(256 // block, 70)}
    weights["z"] = narrow(dtype, 256 // block, 70) if dtype != E2M1 else np.zeros((256 // block, 70), dtype)
    text = f"w = DequantizeLinear <axis = 0, block_size = {block}> (c, s, z) \n y = MatMul(x, w)"
    model = graph(text, {"x": x}, weights)
    rep = sonnx_q.prepare(model, precision="fast")
    assert kernels_of(rep, [x]) == [f"linear {np.dtype(dtype)} x int8"]
    for feed, bound in [(x / 4, 1e-6), (normal(rows, 256), 1e-2)]:
        [expected] = by_definition(model, {"x": feed})
        assert np.linalg.norm(rep.run([feed])[0] - expected) <= bound * np.linalg.norm(expected)
    x[0, 5] = np.nan
    assert np.isnan(rep.run([x])[0][0]).all()


@pytest.mark.parametrize("depth", [5, 72, 96])
def test_fast_rounds_activations_against_weights_with_a_scale_for_each_column(depth):
    x, weights = normal(3, depth), {"c": codes(np.int8, depth, 70), "s": positive(70)}
    model = graph("w = DequantizeLinear(c, s) \n y = MatMul(x, w)", {"x": x}, weights)
    rep, expected = sonnx_q.prepare(model, precision="fast"), x @ (weights["c"] * weights["s"])
    assert kernels_of(rep, [x]) == ["linear int8 x int8"]
    assert np.linalg.norm(rep.run([x])[0] - expected) <= 1e-2 * np.linalg.norm(expected)


@pytest.mark.parametrize("head", ["t = Transpose(w) \n y = MatMul(x, t)", "y = Gemm <transB = 1> (x, w)"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.uint4, np.int8, E2M1])
def test_a_tied_table_is_read_from_the_packed_weights(dtype, head):
    text = f"x = Gather(w, ids) \n {head}"
    if dtype in (np.float32, np.float16):
        weights = {"w": normal(150, 72).astype(dtype)}
    else:
        weights = {"c": narrow(dtype, 150, 72), "s": positive(150, 3)}
        text = f"w = DequantizeLinear <block_size = 32> (c, s) \n {text}"
    feed = {"ids": np.array([0, 149, -70, 64, 63])}
    rep = check(text, feed, weights, outputs=("y", "x"))
    assert kernels_of(rep, feed)[0] == "gather_columns"
    np.testing.assert_array_equal(
        rep.run(feed)[1], by_definition(graph(text, feed, weights, ("x",)), feed)[0]
    )
    with pytest.raises(sonnx_q.InputError, match="150"):
        rep.run({"ids": np.array([0, 1, 2, 3, 150])})


def test_a_tied_table_between_equal_quantizers():
    text = """w = DequantizeLinear(c, s, z) \n x = Gather(w, ids) \n q = QuantizeLinear(x, s, z)
        y = Gemm <transB = 1> (h, w)"""
    table, feed = narrow(np.int8, 150, 72), {"ids": np.array([0, 149, 64]), "h": normal(3, 72)}
    rep = check(text, feed, {"c": table, "s": np.float32(0.25), "z": np.int8(0)}, outputs=("y", "q"))
    np.testing.assert_array_equal(rep.run(feed)[1], table[feed["ids"]])


def test_a_table_that_is_tied_to_matmulnbits_is_held_once():
    text = """table = Reshape(c, shape)
    x = com.microsoft.GatherBlockQuantized <block_size = 32> (table, ids, s)
    y = com.microsoft.MatMulNBits <K = 64, N = 70, block_size = 32> (x, c, s)"""
    weights = {"c": codes(np.uint8, 70, 2, 16), "s": positive(70, 2), "shape": np.array([70, 32])}
    feed = {"ids": np.array([[69, 70, -1, -71, 5]])}
    check(text, feed, weights, ["gather_columns", "linear uint4"], outputs=("y", "x"))


def test_a_table_of_the_heads_shape_is_not_taken_for_it():
    text = "x = Gather(table, ids) \n y = Gemm <transB = 1> (x, w)"
    weights = {"table": normal(20, 8), "w": normal(20, 8, seed=1)}
    check(text, {"ids": np.array([3, 19])}, weights, ["gather", "linear float32"])


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
@pytest.mark.parametrize("left", [np.uint8, np.int8])
@pytest.mark.parametrize("right", [np.uint8, np.int8])
def test_integer_sums_are_exact(rows, depth, columns, left, right):
    feed = {"x": codes(left, rows, depth), "xz": codes(left)}
    weights = {"w": codes(right, depth, columns), "wz": codes(right, columns)}
    check("y = MatMulInteger(x, w, xz, wz)", feed, weights, ["linear int8"])


@pytest.mark.parametrize("weight", [127, -128])
def test_extreme_products_do_not_saturate(weight):
    feed, weights = {"x": np.full((3, 64), 255, np.uint8)}, {"w": np.full((64, 5), weight, np.int8)}
    rep = check("y = MatMulInteger(x, w)", feed, weights, ["linear int8"])
    assert (rep.run(feed)[0] == 64 * 255 * weight).all()


def test_dynamic_quantization_is_one_product():
    text = """
        q, s, z = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, z)
        f = Cast <to = 1> (sums)
        both = Mul(s, ws)
        scaled = Mul(f, both)
        y = Add(b, scaled)
    """
    weights = {"w": codes(np.int8, 50, 70), "ws": positive(70), "b": normal(70)}
    rep = check(text, {"x": normal(2, 9, 50)}, weights)
    assert kernels_of(rep, [normal(2, 9, 50)])[-1] == "linear int8"
    np.testing.assert_array_equal(rep.run([np.zeros((2, 9, 50), np.float32)])[0][1, 2], weights["b"])


ENDINGS = {
    "relu": "y = Relu(h)",
    "residual": "s = Add(r, h) \n y = Clip(s, , half)",
    "gelu": "y = Gelu(h)",
    "tanh gelu": 'y = Gelu <approximate = "tanh"> (h)',
    "gate": "a = HardSwish(h) \n y = Mul(r, a)",
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_endings_are_fused(ending, dtype):
    feed = {"x": normal(2, 15, 20, dtype=dtype), "r": normal(2, 15, 70, dtype=dtype)}
    weights = {"w": normal(20, 70, dtype=dtype), "b": normal(70, dtype=dtype), "half": dtype(0.5)}
    text = "p = MatMul(x, w) \n h = Add(p, b) \n" + ENDINGS[ending]
    check(text, feed, weights, [f"linear {np.dtype(dtype)}"])


def test_an_overflow_inside_a_fused_half_precision_step_shows():
    feed = {"x": np.full((1, 8), 100, np.float16)}
    weights = {"w": np.full((8, 2), 100, np.float16), "b": np.full(2, -60000, np.float16)}
    rep = check("p = MatMul(x, w) \n y = Add(p, b)", feed, weights, ["linear float16"])
    assert np.isposinf(rep.run(feed)[0]).all()


def test_a_residual_that_broadcasts_the_product_is_still_right():
    feed = {"x": normal(1, 8), "r": normal(5, 4)}
    check("p = MatMul(x, w) \n y = Add(p, r)", feed, {"w": normal(8, 4)}, ["python"], dynamic=True)
    check("p = MatMul(x, w) \n y = Add(p, r)", feed, {"w": normal(8, 4)}, ["linear float32", "map"])


def test_a_value_that_others_read_is_not_fused_away():
    text = "p = MatMul(x, w) \n y = Relu(p)"
    check(text, {"x": normal(3, 8)}, {"w": normal(8, 4)}, ["linear float32", "map"], outputs=("y", "p"))


@pytest.mark.parametrize(
    ("axis", "block", "scales"), [(1, 16, (50, 3)), (0, 0, (50,)), (1, 0, (40,)), (1, 0, ())]
)
def test_an_embedding_table_is_dequantized_after_the_lookup(axis, block, scales):
    weights = {
        "c": narrow(ml_dtypes.uint4, 50, 40),
        "s": positive(*scales),
        "z": narrow(ml_dtypes.uint4, *scales),
    }
    text = f"t = DequantizeLinear <axis = {axis}, block_size = {block}> (c, s, z) \n y = Gather(t, i)"
    feed = {"i": ints(3, -1, 7, 7).reshape(2, 2)}
    assert kernels_of(check(text, feed, weights), feed)[-1] == "map"
