"""Training files whose weights are codes, whichever operator reads them."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnxruntime import quantization

import sonnx_q
from sonnx_q import autograd, opt, sonnx
from sonnx_q.layer import checkpoint
from sonnx_q.tensor import Tensor
from tests.networks import distance, mlp, tokens
from tests.ops.cases import codes, normal
from tests.runtime.plans import graph
from tests.support import model_of
from tests.training import check_file, exported, weights_of
from tests.training import fresh_mode as fresh_mode

IMAGES, WORDS = normal(6, 2, 6, 6), np.arange(12).reshape(6, 2) % 11


def convolutional():
    nodes = [
        make_node("Conv", ["x", "first", "first_bias"], ["a"], pads=(1, 1, 1, 1)),
        make_node("Relu", ["a"], ["b"]),
        make_node("MaxPool", ["b"], ["c"], kernel_shape=(2, 2), strides=(2, 2)),
        make_node("Conv", ["c", "second"], ["d"], group=2),
        make_node("Add", ["c", "d"], ["e"]),
        make_node("GlobalAveragePool", ["e"], ["f"]),
        make_node("Flatten", ["f"], ["g"]),
        make_node("MatMul", ["g", "head"], ["y"]),
    ]
    shapes = {"first": (8, 2, 3, 3), "first_bias": (8,), "second": (8, 4, 1, 1), "head": (8, 3)}
    return model_of(nodes, {"x": IMAGES}, weights={name: normal(*s) / 4 for name, s in shapes.items()})


def embedding():
    nodes = [
        make_node("Gather", ["table", "x"], ["a"]),
        make_node("Flatten", ["a"], ["b"]),
        make_node("MatMul", ["b", "head"], ["y"]),
    ]
    return model_of(nodes, {"x": WORDS}, weights={"table": normal(11, 4), "head": normal(8, 3) / 2})


def statically(model, path, x, **options):
    batches = iter([{"x": x}, {"x": x * np.float32(1.2) if x.dtype == np.float32 else x}])  # with headroom
    reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
    unsigned = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(
        model, path, reader, quantization.QuantFormat.QOperator, **unsigned, **options
    )


def dynamically(model, path, x, **options):
    quantization.quantize_dynamic(model, path, reduce_range=True, **options)


def gradients_of(net, x, dy):
    net.train()
    return {w.name.removesuffix("_quantized"): g.data for w, g in autograd.backward(net.forward(x)[0], dy)}


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("build", "inputs", "quantize", "reader"),
    [
        (convolutional, IMAGES, statically, "QLinearConv"),
        (convolutional, IMAGES, dynamically, "ConvInteger"),
        (embedding, WORDS, statically, "QLinearMatMul"),
        (embedding, WORDS, dynamically, "MatMulInteger"),
    ],
)
def test_files_of_integer_operators(build, inputs, quantize, reader, per_channel, tmp_path):
    quantize(build(), tmp_path / "q.onnx", inputs, per_channel=per_channel)
    original, x = onnx.load(tmp_path / "q.onnx"), Tensor(data=inputs)
    assert reader in [node.op_type for node in original.graph.node]
    net, before = sonnx.SONNXModel(original), weights_of(original)
    [y] = net.forward(x)
    for name, weight in weights_of(exported([x], [y])).items():
        np.testing.assert_array_equal(weight, before[name], strict=True)

    # The float model is the oracle, at outputs that cannot have saturated.
    dy = normal(6, 3) * (y.data > y.data.min()) * (y.data < y.data.max())
    ours, expected = gradients_of(net, x, dy), gradients_of(sonnx.SONNXModel(build()), x, dy)
    assert ours.keys() == expected.keys() == {name.removesuffix("_quantized") for name in net.get_params()}
    for name, gradient in expected.items():
        assert distance([ours[name]], [gradient]) < 0.15, name

    optimizer, losses = opt.Adam(0.01), []
    for _ in range(25):
        optimizer(loss := autograd.softmax_cross_entropy(net.forward(x)[0], np.arange(6) % 3))
        losses.append(float(loss))
    assert losses[-1] < 0.8 * losses[0]
    tuned = exported([x], outputs := net.forward(x))
    assert {
        name for name, w in weights_of(tuned).items() if (w != before[name]).any()
    } == net.get_params().keys()
    check_file(tuned, [x], outputs)


def test_a_product_of_codes_has_the_gradient_of_its_float_twin():
    a, b, scales, step = codes(np.uint8, 2, 3, 5), codes(np.int8, 5, 4), normal(4) ** 2, np.float32(0.5)
    weights = {
        "b": b,
        "step": step,
        "scales": scales,
        "zero": np.uint8(99),
        "zeros": np.int8([1, -2, 0, 3]),
        "wide": np.float32(40),
    }
    nodes = [
        make_node("QLinearMatMul", ["x", "step", "zero", "b", "scales", "zeros", "wide", "zero"], ["q"]),
        make_node("DequantizeLinear", ["q", "wide", "zero"], ["y"]),
    ]
    net, dy = sonnx.SONNXModel(model_of(nodes, {"x": a}, weights=weights)), normal(2, 3, 4)
    left, right = (a - 99.0) * step, (b - weights["zeros"].astype(float)) * scales
    np.testing.assert_allclose(net.get_params()["b"].data, right, 1e-6)
    unsaturated = np.abs(left @ right / 40 + 99 - 127.5) <= 128
    assert 0 < unsaturated.mean() < 1
    expected = np.einsum("nik,nij->kj", left, dy * unsaturated)
    np.testing.assert_allclose(gradients_of(net, Tensor(data=a), dy)["b"], expected, 1e-5, 1e-4)


def test_codes_stay_fixed_where_a_reader_does_not_say_what_they_stand_for():
    nodes = [
        make_node("DequantizeLinear", ["q", "s"], ["w"]),
        make_node("Cast", ["q"], ["raw"], to=1),
        make_node("Sum", ["x", "w", "raw"], ["y"]),
    ]
    model = model_of(nodes, {"x": normal(2)}, weights={"q": np.int8([1, 2]), "s": np.float32(2)})
    assert not sonnx.SONNXModel(model).get_params()


@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4", "nvfp4", "mxfp4"])
def test_what_the_quantizer_writes_has_a_gradient_for_every_weight(scheme):
    (feed,) = tokens(0, 1)
    [x] = (Tensor(data=array) for array in feed.values())
    net, twin = (
        sonnx.SONNXModel(sonnx_q.quantize(mlp(), scheme, [feed], algorithm="rtn", activations=True)),
        sonnx.SONNXModel(mlp()),
    )
    dy = normal(*twin.forward(x)[0].shape)
    ours, expected = gradients_of(net, x, dy), gradients_of(twin, x, dy)
    assert len(ours) == len(expected) == len(net.get_params())
    for name in ("w0", "w1"):
        gradient = ours[name].T if "fp4" in scheme else ours[name]
        assert distance([gradient], [expected[name]]) < 0.5


def integer_product(tail):
    text = f"""
        q, step, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, zero)
        wide = Cast <to = 1> (sums)
        {tail.replace(";", chr(10))}
    """
    floats = {"columns": (3,), "rows": (3, 1), "one": (), "bias": (3,), "gain": (3,)}
    weights = {name: normal(*shape, seed=len(name)) for name, shape in floats.items() if name in tail}
    return graph(text, {"x": normal(3, 8)}, weights | {"w": codes(np.int8, 8, 3)})


@pytest.mark.parametrize(
    ("tail", "scale", "others"),
    [
        ("a = Mul(wide, one); b = Mul(a, columns); y = Mul(b, gain)", "columns", {"gain"}),
        ("a = Mul(columns, wide); y = Mul(a, one)", "columns", set()),
        ("a = CastLike(columns, wide); y = Mul(wide, a)", "columns", set()),
        ("a = Mul(wide, one); y = Mul(a, rows)", "one", set()),
        ("y = Mul(wide, rows)", None, set()),
        ("a = Mul(wide, step); b = Add(a, bias); y = Mul(b, gain)", None, {"bias", "gain"}),
    ],
)
def test_which_factor_is_the_scale_of_integer_weights(tail, scale, others):
    model = integer_product(tail)
    found, stored = sonnx.SONNXModel(model).get_params(), weights_of(model)
    assert found.keys() == others | ({"w"} if scale else set())
    if scale:
        np.testing.assert_array_equal(found["w"].data, stored["w"] * stored[scale])


def test_a_checkpoint_with_scales_and_no_masters_keeps_the_codes(tmp_path):
    model = integer_product("a = Mul(wide, step); b = Mul(a, columns); y = Add(b, bias)")
    net, stored, x = sonnx.SONNXModel(model), weights_of(model), Tensor(data=normal(3, 8))
    states = {"columns": Tensor(data=stored["columns"] / 2), "bias": Tensor((3,))}
    checkpoint.write(tmp_path / "states.zip", checkpoint.Checkpoint(states, {}, {}))
    with warnings.catch_warnings(action="error"):
        net.load_states(tmp_path / "states.zip")
    after = weights_of(exported([x], net.forward(x)))
    np.testing.assert_array_equal(after["w"], stored["w"])
    np.testing.assert_array_equal(after["columns"], stored["columns"] / 2)


def test_a_scale_that_a_subgraph_reads_and_a_finite_mask_are_no_weights():
    body = "b () => (float[2] z) { z = DequantizeLinear <axis = 0> (q, line) }"
    text = f"""
        line = Squeeze(scales)
        w = If <then_branch = {body}, else_branch = {body}> (flag)
        y = Sum(w, mask, bias)
    """
    weights = {
        "q": np.int8([1, 2]),
        "scales": normal(1, 2),
        "mask": np.float32([0, -3e38]),
        "bias": normal(2),
    }
    assert sonnx.SONNXModel(graph(text, {"flag": np.array(True)}, weights)).get_params().keys() == {
        "q",
        "bias",
    }
