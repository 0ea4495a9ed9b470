import itertools

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime import quantization

import sonnx_q
from tests.ops.cases import check_against_onnxruntime, check_refused, codes, normal, positive, table
from tests.ops.contrib.oracle import check, check_error, expected_of, ms
from tests.support import model_of, run_onnxruntime


def cases(dtype):
    x, other = (
        (codes(dtype, 2, 5, 6, 3, seed=s), np.float32(0.031 + s / 70), dtype(9 * s + 3)) for s in (0, 1)
    )
    y, unit = (np.float32(0.047), dtype(20)), (np.float32(1 / 256), dtype(np.iinfo(dtype).min))
    a, b, c = (
        (codes(dtype, 4, 4), *x[1:]),
        (codes(np.int8, 4, 4), positive(4) / 99, np.zeros(4, np.int8)),
        codes(np.int16, 4).astype(np.int32),
    )
    return [
        *(ms(name, *x, other[0][0, 0], *other[1:], *y) for name in ("QLinearAdd", "QLinearMul")),
        ms("QLinearSigmoid", *x, *unit),
        ms("QLinearLeakyRelu", *x[:2], None, *y, alpha=0.2),
        *(ms("QLinearSoftmax", *x, *unit, axis=1, attributes={"opset": opset}) for opset in (11, 13)),
        ms("QLinearConcat", *y, *x, *other, axis=-2),
        ms("QLinearWhere", normal(6, 1) > 0, *x, *other, *y),
        *(ms("QGemm", *a, *b, c, *y, alpha=0.1, transA=t, transB=1 - t) for t in (0, 1)),
        ms("QGemm", *a, *b, c[:1], alpha=0.5),
        ms("QGemm", *a, b[0], np.float32(0.01), np.int8(3), c[:, None]),
        ms("QGemm", *a, *b),
        ms(
            "NhwcMaxPool",
            x[0],
            kernel_shape=[3, 2],
            strides=[2, 2],
            pads=[1, 0, 1, 0],
            dilations=[1, 2],
            ceil_mode=1,
        ),
        ms("QLinearAdd", *x, *other, y[0]),
        ms("QuantizeLinear", normal(2, 4), y[0]),
        ms("QuantizeLinear", normal(2, 4), positive(2) / 5000, np.int16([3, -9]), axis=-2),
        ms("DequantizeLinear", c, y[0]),
        ms(
            "QLinearConv",
            *x,
            codes(dtype, 5, 1, 2, 2),
            positive(5) / 999,
            np.zeros(5, dtype),
            *y,
            group=5,
            pads=[1, 0, 0, 1],
            strides=[2, 1],
            dilations=[1, 2],
        ),
        ms("QuantizeLinear", normal(2, 4), positive(4) / 50, codes(dtype, 4) // 4),
        ms("DequantizeLinear", a[0], positive(4), codes(dtype, 4), axis=0),
        ms(
            "QLinearConv",
            *x,
            codes(np.int8, 4, 3, 2, 2),
            np.float32(0.001),
            np.int8(0),
            *y,
            c,
            channels_last=1,
        ),
        *(
            ms("QLinearAveragePool", *x, *y, kernel_shape=(3, 2), strides=(2, 1), channels_last=last, **more)
            for last in (0, 1)
            for more in (
                {"pads": (1, 0, 1, 1), "count_include_pad": 1},
                {"auto_pad": "SAME_LOWER"},
                {"ceil_mode": 1},
            )
        ),
    ]


@table(*cases(np.uint8), *cases(np.int8))
def test_within_a_step_of_onnxruntime(case):
    check(case, steps=1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("shape", [(3, 4, 40), (9, 2, 2, 30), (9, 30, 2, 2), (2, 3, 2, 3, 4)])
@pytest.mark.parametrize("y_scale", [0.1, 0.003])
def test_the_global_pool_equals_onnxruntime_even_at_ties(dtype, channels_last, shape, y_scale):
    parameters = np.float32(0.1), dtype(101), np.float32(y_scale), dtype(3)
    check_against_onnxruntime(
        ms("QLinearGlobalAveragePool", codes(dtype, *shape), *parameters, channels_last=channels_last)
    )


def test_the_pool_rounds_before_an_odd_zero_point_and_leaves_out_the_overhang():
    one = np.float32(1)
    attributes = {"kernel_shape": (2,), "strides": (2,), "ceil_mode": 1, "count_include_pad": 1}
    case = ms(
        "QLinearAveragePool", np.uint8([[[0, 1, 100]]]), one, np.uint8(0), one, np.uint8(1), **attributes
    )
    np.testing.assert_array_equal(case.run()[0], [[[1, 101]]])


def test_without_zero_points_the_output_has_the_type_of_the_input():
    one = np.float32(1)
    case = ms("QLinearAveragePool", np.int8([[[-7, -9]]]), one, None, one, kernel_shape=(2,))
    np.testing.assert_array_equal(case.run()[0], np.int8([[[-8]]]), strict=True)


def test_qgemm_quantizes_only_with_both_a_scale_and_a_zero_point():
    x = codes(np.uint8, 4, 4), np.float32(0.01), np.uint8(120)
    check(ms("QGemm", *x, *x, None, np.float32(0.5)), expected_of(ms("QGemm", *x, *x)))
    check_error(ms("QGemm", *x, *x, None, None, np.uint8(3)), "y_zero_point needs y_scale")


def test_the_global_pool_refuses_scales_by_channel():
    x, zero = codes(np.uint8, 1, 2, 3), np.uint8(0)
    check_refused(ms("QLinearGlobalAveragePool", x, positive(2), zero, positive(), zero), "x_scale")


def test_the_pool_refuses_dilations():
    case = ms(
        "QLinearAveragePool",
        codes(np.uint8, 1, 1, 5),
        positive(),
        None,
        positive(),
        kernel_shape=(2,),
        dilations=(2,),
    )
    with pytest.raises(sonnx_q.SonnxError, match="dilations"):
        case.run()


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def float_pools(rank):
    yield helper.make_node("GlobalAveragePool", ["x"], ["y"])
    for stride, padding in itertools.product(
        (1, 2), ({}, {"pads": [1] * 2 * rank}, {"auto_pad": "SAME_UPPER"})
    ):
        yield helper.make_node(
            "AveragePool", ["x"], ["y"], kernel_shape=[3] * rank, strides=[stride] * rank, **padding
        )


@pytest.mark.parametrize("kind", [quantization.QuantType.QUInt8, quantization.QuantType.QInt8])
@pytest.mark.parametrize(("rank", "node"), [(rank, node) for rank in (1, 2, 3) for node in float_pools(rank)])
def test_pools_as_onnxruntime_quantizes_them(tmp_path, kind, rank, node):
    feed, path = {"x": normal(2, 3, *(8, 7, 6)[:rank]) + 1}, tmp_path / "pool.onnx"
    # The quantizer takes a global pool only when its input is already quantized.
    node.input[0] = "product"
    model = model_of([helper.make_node("Mul", ["x", "x"], ["product"]), node], feed)
    quantization.quantize_static(
        onnx.shape_inference.infer_shapes(model),
        path,
        Calibration(feed),
        quantization.QuantFormat.QOperator,
        activation_type=kind,
    )
    model = onnx.load(path)
    [pool] = [made for made in model.graph.node if made.op_type == f"QLinear{node.op_type}"]
    [step] = [onnx.numpy_helper.to_array(w) for w in model.graph.initializer if w.name == pool.input[3]]
    difference = sonnx_q.run_model(model, feed)[0] - run_onnxruntime(model, feed)[0]
    assert np.rint(np.abs(difference) / step).max() <= 1
