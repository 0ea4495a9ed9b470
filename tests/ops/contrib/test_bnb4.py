"""MatMulBnb4."""

import numpy as np
import pytest
from onnx.helper import make_node
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

import sonnx_q
from tests.ops.cases import codes, normal, positive
from tests.ops.contrib.layers import assert_near, check_layer
from tests.ops.contrib.oracle import ms
from tests.runtime.plans import kernels_of
from tests.support import model_of, run_onnxruntime


def bnb4(x, k, n, block, kind=1, **attributes):
    stored = codes(np.uint8, (n * k + 1) // 2), positive(-(-n * k // block)).astype(x.dtype)
    return ms("MatMulBnb4", x, *stored, K=k, N=n, block_size=block, quant_type=kind, **attributes)


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize(("k", "n", "block"), [(128, 70, 64), (512, 3, 256), (72, 5, 16), (96, 7, 64)])
def test_weights_stay_packed_where_eight_rows_share_a_scale(k, n, block, rows, kind, isa):
    assert check_layer(bnb4(normal(1, rows, k), k, n, block, kind), [0]) == ["linear bnb4"]


@pytest.mark.parametrize("kind", [0, 1])
def test_every_code_has_onnxruntimes_value_to_the_bit(kind, isa):
    case = bnb4(np.eye(64, dtype=np.float32), 64, 8, 64, kind)
    check_layer(case, [0], error=1e-12)


def test_other_weights_are_dequantized_in_each_run():
    assert check_layer(bnb4(normal(3, 37), 37, 5, 16), [0]) == ["dequantize_codebook", "matmul"]


def test_the_product_of_a_backward_pass():
    """The expectation is the schema's: ONNX Runtime's CPU kernel transposes B whatever `transB` says."""
    [transposed], x = run_onnxruntime(*bnb4(np.eye(32, dtype=np.float32), 32, 6, 32).model()), normal(3, 6)
    kernels = check_layer(bnb4(x, 32, 6, 32, transB=0), [0], [x @ transposed.T])
    assert kernels == ["transposed_linear bnb4"]


def test_halves_and_weights_that_are_fed():
    check_layer(bnb4(normal(3, 64, dtype=np.float16), 64, 9, 32, training_mode=1), [0])
    check_layer(bnb4(normal(3, 64), 64, 9, 32))


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("kind", [0, 1])
def test_a_file_from_onnxruntimes_quantizer(kind, precision):
    feed, weights = {"x": normal(2, 5, 96)}, {"v": normal(96, 40), "b": normal(40), "w": normal(40, 24)}
    nodes = [("MatMul", "xv", "p"), ("Add", "pb", "s"), ("Relu", "s", "h"), ("MatMul", "hw", "y")]
    quantizer = MatMulBnb4Quantizer(
        model_of([make_node(*node) for node in nodes], feed, weights=weights), kind, 64
    )
    quantizer.process()
    rep = sonnx_q.prepare(model := quantizer.model.model, precision=precision)
    assert kernels_of(rep, feed) == ["linear bnb4"] * 2
    assert_near(rep.run(feed)[0], run_onnxruntime(model, feed)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_type": 2}, "quant_type"),
        ({"block_size": 24}, "block_size"),
        ({"block_size": 64}, "absmax has shape"),
        ({"N": 5}, "B has shape"),
        ({"K": 32, "N": 8}, "A has rows of 64"),
    ],
)
def test_refusals(change, message):
    case = bnb4(normal(3, 64), 64, 4, 32)
    case.attributes |= change
    with pytest.raises(sonnx_q.SonnxError, match=message):
        case.run()
