import ml_dtypes
import numpy as np
import pytest

import sonnx_q
from tests.ops.cases import codes, ints, normal, positive, table
from tests.ops.contrib.oracle import assert_close, check, expected_of, halved, int32, ms, with_weights
from tests.runtime.plans import by_definition, python_steps
from tests.support import model_of, run_onnxruntime

STEP = np.float32(0.01)


def n_bits(bits, k, *more):
    blocks = -(-k // 32)
    return ms(
        "MatMulNBits",
        normal(2, 3, k),
        codes(np.uint8, 5, blocks, 4 * bits),
        positive(5, blocks) * STEP,
        *more,
        K=k,
        N=5,
        bits=bits,
        block_size=32,
    )


@table(
    *(n_bits(bits, k) for bits in (2, 4, 8) for k in (64, 72)),
    n_bits(4, 72, codes(np.uint8, 5, 2), None, normal(5)),
    n_bits(8, 72, codes(np.uint8, 5, 3)),
    n_bits(4, 64, positive(5, 2) * 4),
    n_bits(4, 64, None, (np.arange(64) % 2).astype(np.int32)),
    *(
        ms(
            "GatherBlockQuantized",
            codes(np.uint8, 6, 6 * bits),
            ints([5, 0], [-1, 2]),
            positive(6, 3),
            *zeros,
            bits=bits,
            block_size=16,
        )
        for bits, zeros in [(4, ()), (8, ()), (4, [codes(np.uint8, 6, 2)])]
    ),
)
@pytest.mark.parametrize("stored", [True, False])
def test_narrow_weights(case, stored):
    model, feed = case.model()
    given = "x0" if case.op_type == "MatMulNBits" else "x1"
    weights = {name: feed.pop(name) for name in list(feed) if stored and name != given}
    model = model_of(model.graph.node, feed, ["y0"], weights)
    np.testing.assert_allclose(sonnx_q.run_model(model, feed)[0], run_onnxruntime(model, feed)[0], 1e-5, 1e-5)
    assert not stored or python_steps(model, feed) == []


def test_gather_from_an_int4_table_blocked_along_the_gathered_axis():
    weights = {"x0": (codes(np.int8, 40, 3) >> 4).astype(ml_dtypes.int4), "x2": positive(3, 3)}
    model, _ = ms(
        "GatherBlockQuantized", weights["x0"], ints(0), weights["x2"], quantize_axis=0, block_size=16
    ).model()
    feed = {"x1": ints(39, 0, 17)}
    model = model_of(model.graph.node, feed, ["y0"], weights)
    np.testing.assert_array_equal(sonnx_q.run_model(model, feed)[0], run_onnxruntime(model, feed)[0])


def test_a_weight_too_short_for_its_attributes_is_refused():
    case = n_bits(4, 64)
    case.attributes["N"] = 6
    with pytest.raises(sonnx_q.InvalidModelError, match="160 bytes"):
        case.run()


@table(
    *(halved(n_bits(bits, 72, codes(np.uint8, 5, -(-3 * bits // 8)), None, normal(5))) for bits in (2, 4, 8)),
    halved(n_bits(4, 64, positive(5, 2) * 4)),
    n_bits(2, 72, positive(5, 3)),
    n_bits(4, 72, codes(np.uint8, 10)),
    n_bits(4, 72, positive(5, 3), int32(np.arange(96) % 3)),
    *(
        ms(
            "MatMulNBits",
            normal(2, 3, 64),
            codes(np.uint8, *shape),
            positive(0),
            *more,
            K=64,
            N=5,
            block_size=32,
        )
        for shape, more in [((0, 2, 16), ()), ((5, 0, 0), (None, None, normal(5)))]
    ),
)
def test_more_forms_of_the_product(case):
    check(case, open_sizes=False)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_reordered_blocks_keep_their_packed_zero_points(bits):
    """ONNX Runtime ignores them, so it is given each block's part of the sum with its own parameters."""
    zeros, blocks = codes(np.uint8, 5, -(-bits // 4)), np.arange(64) % 2
    case, expected = n_bits(bits, 64, zeros, int32(blocks)), 0
    for block in (0, 1):
        zero = (zeros[:, block * bits // 8] >> block * bits % 8) & (2**bits - 1)
        twice = np.stack([zero, zero], 1) if bits == 8 else (zero | zero << bits)[:, None]
        part = n_bits(bits, 64, twice)
        part.inputs[0], part.inputs[2] = part.inputs[0] * (blocks == block), part.inputs[2][:, [block, block]]
        expected = expected + expected_of(part)[0]
    check(case, [expected], open_sizes=False)


def lookup(*inputs, block_size=16, **attributes):
    return ms("GatherBlockQuantized", *inputs, block_size=block_size, opset=23, **attributes)


def nibbles(dtype, *shape):
    return (codes(np.uint8, *shape) >> 5).astype(dtype)


ROWS = ints([5, 6, -6], [-7, 0, 99])  # three are out of range


@table(
    *(lookup(codes(np.uint8, 6, 6 * bits), ROWS, positive(6, 3), bits=bits) for bits in (2, 4, 8)),
    lookup(codes(np.uint8, 6, 24), int32(ROWS), positive(6, 3).astype(np.float16), codes(np.uint8, 6, 2)),
    lookup(
        codes(np.uint8, 6, 2, 24), np.int64(6), positive(6, 2, 3), codes(np.uint8, 6, 2, 2), quantize_axis=-1
    ),
    lookup(codes(np.uint8, 1, 8), ROWS, positive(1, 1)),
    lookup(nibbles(ml_dtypes.uint4, 6, 33), ROWS, positive(6, 3), nibbles(ml_dtypes.uint4, 6, 3)),
    lookup(nibbles(ml_dtypes.int4, 20, 6), ROWS, positive(2, 6), gather_axis=-1, quantize_axis=0),
    lookup(normal(6, 40).astype(ml_dtypes.float8_e4m3fn), ROWS, positive(1, 3)),
    lookup(normal(6, 40).astype(ml_dtypes.float8_e5m2fnuz), ROWS, positive(6, 1), block_size=0),
    lookup(normal(6, 40).astype(ml_dtypes.float4_e2m1fn), ROWS, positive(6, 3)),
)
def test_a_lookup_out_of_range_gives_zeros(case):
    model, feed = with_weights(case, [1])
    expected = run_onnxruntime(model, feed)
    assert_close(sonnx_q.run_model(model, feed), expected)
    assert_close(by_definition(model, feed), expected)
    assert_close(sonnx_q.run_node(model.graph.node[0], case.inputs), expected)
