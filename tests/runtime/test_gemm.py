"""The GEMM's packer and epilogue, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import sonnx_q
from sonnx_q.errors import InputError
from sonnx_q.kernels import gemm
from sonnx_q.kernels.gemm import Epilogue, Input, Operation
from tests.ops.cases import codes, ints, normal
from tests.runtime.plans import check, graph

pytestmark = pytest.mark.usefixtures("isa")
NIBBLES = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float4_e2m1fn]


def nibbles(dtype, *shape):
    return (codes(np.uint8, *shape) & 15).view(dtype)


@pytest.mark.parametrize("dtype", NIBBLES)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
def test_codes_two_to_a_byte(dtype, axis, layout):
    w = nibbles(dtype, 44, 70)
    low, high = (w.view(np.uint8).take(range(i, w.shape[axis], 2), axis) for i in (0, 1))
    weights = gemm.blocked_weights(gemm.NibblePairs(layout(low | high << 4), np.dtype(dtype), axis), 16)
    np.testing.assert_array_equal(
        gemm.linear(weights).run(np.eye(44, dtype=np.float32)), w.astype(np.float32)
    )


@pytest.mark.parametrize(
    ("shape", "axis", "moves"),
    [
        ((70, 64), 1, "w = Transpose(d)"),
        ((64, 71), 0, "w = Identity(d)"),
        ((70, 2, 32), 2, "r = Reshape(d, rows) \n w = Transpose(r)"),
        ((2, 70, 32), 2, "t = Transpose <perm = [0, 2, 1]> (d) \n w = Reshape(t, columns)"),
    ],
)
def test_stored_codes_reach_the_kernel_through_any_moves(shape, axis, moves):
    of_scales = tuple(size // 32 if i == axis else size for i, size in enumerate(shape))
    weights = {"c": nibbles(ml_dtypes.int4, *shape), "s": normal(*of_scales)}
    weights |= {"rows": ints(70, 64), "columns": ints(64, 70)}
    text = f"d = DequantizeLinear <axis = {axis}, block_size = 32> (c, s) \n {moves} \n y = MatMul(x, w)"
    check(text, {"x": normal(5, 64)}, weights, ["linear int4"])


@pytest.mark.parametrize("scale_type", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("odd_one", [1, 1 + 2**-9, 1 + 2**-20, 2**-40])
@pytest.mark.parametrize("zeros", [3, [3, 3, 3], [3, 3, -8]])
def test_scales_and_zero_points_that_are_stored_in_fewer_bits_keep_their_values(scale_type, odd_one, zeros):
    w, scales = nibbles(ml_dtypes.int4, 48, 70), normal(70, 3).T.astype(scale_type).astype(np.float32)
    scales[2, 69] = odd_one
    zeros = np.array(zeros, np.int8).reshape(-1, 1)
    linear = gemm.linear(gemm.blocked_weights(w, 16, scales, zero_points=zeros))
    expected = (w.astype(np.float32).reshape(3, 16, 70) - zeros[:, None]) * scales[:, None]
    np.testing.assert_array_equal(linear.run(np.eye(48, dtype=np.float32)), expected.reshape(48, 70))


@pytest.mark.parametrize("rows", [1, 7, 9])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("block", [16, 32, 64])
@pytest.mark.parametrize(
    ("dtype", "code", "zeros"),
    [
        (ml_dtypes.uint4, 15, [0, 0]),
        (ml_dtypes.uint4, 15, [0, 15]),
        (ml_dtypes.float4_e2m1fn, 6, None),
        (np.int8, 127, None),
        (np.int8, -128, [0, 127]),
    ],
)
def test_int8_activations_hold_the_largest_sums(rows, sign, block, dtype, code, zeros):
    zero_points = None if zeros is None else np.array(zeros, np.int8)
    weights = gemm.blocked_weights(np.full((64, 2), code, dtype), block, zero_points=zero_points)
    y = gemm.linear(weights, quantize_a=True).run(np.full((rows, 64), sign * 127, np.float32))
    np.testing.assert_array_equal(
        y, np.broadcast_to(sign * 127 * 64 * (code - np.array(zeros or 0)), y.shape)
    )


@pytest.mark.parametrize("rows", [1, 9])
def test_int8_activations_keep_rows_apart(rows):
    """Blocks of neighbouring rows are quantized together."""
    text = "w = DequantizeLinear <axis = 0, block_size = 32> (c, s) \n y = MatMul(x, w)"
    x, weights = normal(rows + 1, 96), {"c": nibbles(ml_dtypes.int4, 96, 70), "s": normal(3, 70)}
    rep = sonnx_q.prepare(graph(text, {"x": x}, weights, dynamic=True), precision="fast")
    x[0, -1] = np.inf
    [together], [alone] = rep.run([x]), rep.run([x[1:]])
    assert not np.isfinite(together[0]).any()
    np.testing.assert_array_equal(together[1:], alone)


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("float_type", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("dtype", "block"),
    [
        (ml_dtypes.int4, 32),
        (ml_dtypes.uint4, 128),
        (ml_dtypes.float4_e2m1fn, 16),
        (np.int8, 16),
        (np.uint8, 64),
        (ml_dtypes.float8_e4m3fn, 32),
        (None, 256),
    ],
)
def test_a_row_has_the_same_bits_alone_and_among_eight(dtype, block, float_type, precision):
    x, c = normal(8, 256).astype(float_type), abs(normal(256, 70) * 2).clip(0, 6).astype(dtype or float_type)
    weights = {"c": c, "s": normal(256 // block, 70).astype(float_type), "z": c[: 256 // block]}
    parameters = "s, z" if dtype in (ml_dtypes.uint4, np.uint8) else "s"
    text = f"w = DequantizeLinear <axis = 0, block_size = {block}> (c, {parameters}) \n y = MatMul(x, w)"
    model = graph(text if dtype else "y = MatMul(x, c)", {"x": x}, weights, dynamic=True)
    rep = sonnx_q.prepare(model, precision=precision)
    alone = np.concatenate([rep.run([row[None]])[0] for row in x])
    for rows in range(2, 9):
        np.testing.assert_array_equal(rep.run([x[:rows]])[0], alone[:rows])


SCALE, BIAS, OPERAND = normal(70), normal(70), normal(9, 70)
AFFINE = [Operation("mul", SCALE), Operation("add", BIAS)]


@pytest.mark.parametrize(
    ("operations", "formula"),
    [
        (AFFINE, lambda x: x * SCALE + BIAS),
        (AFFINE[::-1], lambda x: (x + BIAS) * SCALE),
        (
            [*AFFINE, Operation("add", Input.OPERAND), Operation("clip", 0, 2)],
            lambda x: (x * SCALE + BIAS + OPERAND).clip(0, 2),
        ),
        (
            [Operation("sub", Input.OPERAND), Operation("abs"), Operation("sqrt"), Operation("max", BIAS)],
            lambda x: np.maximum(np.sqrt(abs(x - OPERAND)), BIAS),
        ),
        (
            [Operation("quantize", 0.25, 3), Operation("dequantize", SCALE, 3)],
            lambda x: np.rint(4 * x) * SCALE,
        ),
        ([Operation("round_float16"), Operation("div", 3)], lambda x: x.astype(np.float16) / np.float32(3)),
    ],
)
def test_an_epilogue_is_its_operations_in_order(operations, formula):
    x = normal(9, 70)
    linear = gemm.linear(gemm.float_weights(np.eye(70, dtype=np.float32)[None, None]), Epilogue(operations))
    operands = [OPERAND] if any(operation.b is Input.OPERAND for operation in operations) else []
    np.testing.assert_array_equal(linear.run(x, *operands), formula(x))


@pytest.mark.parametrize(("operations", "count"), [([Operation("add", Input.OPERAND)], 1), ([], 2)])
def test_an_operand_is_neither_missed_nor_ignored(operations, count):
    linear = gemm.linear(gemm.float_weights(normal(1, 1, 3, 3)), Epilogue(operations))
    with pytest.raises(InputError, match="the inputs that the epilogue reads"):
        linear.run(*[normal(2, 3)] * count)
