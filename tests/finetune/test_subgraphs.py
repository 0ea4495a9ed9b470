"""Weights that subgraphs store or read train, fake-quantize and are exported as those of a main graph are."""

import copy
import pickle

import numpy as np
import onnx
import pytest

import sonnx_q
from sonnx_q import sonnx
from tests.finetune.fused_models import octets, tensors, train
from tests.networks import distance, normal
from tests.support import run_onnxruntime
from tests.tools_support import nodes, parsed, weights
from tests.training import fresh_mode as fresh_mode

X = normal(0, 6, 32)
WEIGHTS = {
    "w": normal(1, 32, 32, scale=0.2),
    "b": normal(2, 32, scale=0.1),
    "q": np.random.default_rng(3).integers(-8, 8, (32, 32), np.int8),
    "s": np.array(0.03, np.float32),
    "n": octets(4, 32, 1, 16),
    "ns": np.full((32, 1), 0.03, np.float32),
}
LAYERS = {
    "float": ("r = Gemm<transB = 1>(x, w, b)", "w b"),
    "codes": ("d = DequantizeLinear(q, s) r = MatMul(x, d)", "q s"),
    "fused": ("r = com.microsoft.MatMulNBits<K = 32, N = 32, bits = 4, block_size = 32>(x, n, ns)", "n ns"),
}
FORMS = {
    "flat": "{layer} y = Identity(r)",
    "If": "y = If(c) <then_branch = t () => (float[6, 32] r) <{own}> {{ {layer} }},"
    " else_branch = e () => (float[6, 32] m) {{ m = Neg(x) }}>",
    "Loop": "one = Constant<value = int64 {{1}}>() y = Loop(one, c, x)"
    " <body = l (int64 i, bool go, float[6, 32] z)"
    " => (bool on, float[6, 32] r) <{own}> {{ on = Identity(go) {layer} }}>",
}
FEED = {"x": X, "c": np.array(True)}


def build(form, layer, inside=False):
    text, names = LAYERS[layer]
    own = ", ".join(f"float {name}" for name in names.split() if inside)
    body = FORMS[form].format(layer=text, own=own).replace("<> ", "")
    return parsed(
        f"g (float[6, 32] x, bool c) => (float[6, 32] y) {{ {body} }}",
        **{x: WEIGHTS[x] for x in names.split()},
    )


def result(net, feed=FEED):
    return net(*tensors(feed))[0].data


def exported(net, feed=FEED):
    model = sonnx_q.to_onnx(xs := tensors(feed), net(*xs))
    onnx.checker.check_model(model, full_check=True)
    return model


@pytest.mark.parametrize("inside", [False, True], ids=["read", "stored"])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("form", ["If", "Loop"])
def test_weights_train_and_are_exported(form, layer, inside):
    expected = result(train(sonnx.SONNXModel(build("flat", layer)), FEED))
    model = build(form, layer, inside)
    net = train(sonnx.SONNXModel(model), FEED)
    assert distance([result(net)], [expected]) < 1e-6
    assert distance(run_onnxruntime(model, FEED), [expected]) > 0.1
    back = exported(net)
    assert distance(run_onnxruntime(back, FEED), [expected]) < 1e-5
    assert weights(back).keys() >= set(LAYERS[layer][1].split())
    assert len(nodes(back, "MatMulNBits")) == (layer == "fused")


@pytest.mark.parametrize(
    "formats", [("int4",), ("int8", "int8"), ("nvfp4", "nvfp4"), ("mxfp4", "mxfp4")], ids="+".join
)
@pytest.mark.parametrize("form", ["If", "Loop"])
def test_layers_are_fake_quantized_and_exported_as_codes(form, formats):
    expected = result(train(sonnx.SONNXModel(build("flat", "float")).fake_quantize(*formats), FEED))
    net = train(sonnx.SONNXModel(build(form, "float", inside=True)).fake_quantize(*formats), FEED)
    for each in net, copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        assert distance([result(each)], [expected]) < 1e-6
    back = exported(net)
    assert distance(sonnx_q.prepare(back).run(FEED), [expected]) < 1e-5
    assert weights(back)["w"].itemsize == 1
    assert not [x for x in weights(back).values() if x.dtype == np.float32 and x.shape == (32, 32)]


def test_the_input_of_a_layer_that_was_never_reached_stays_float(caplog):
    net = sonnx.SONNXModel(build("If", "float")).fake_quantize("int8", "int8")
    net.eval()
    back = exported(net, FEED | {"c": np.array(False)})
    assert "no input has reached these layers" in caplog.text
    assert not nodes(back, "QuantizeLinear")
    assert distance(run_onnxruntime(back, FEED), [X @ WEIGHTS["w"].T + WEIGHTS["b"]]) < 0.01


def test_branches_may_store_different_weights_under_one_name():
    branch = "{} () => (float[6, 32] r) <float[1] w = {{{}}}> {{ r = Mul(x, w) }}"
    text = f"y = If(c) <then_branch = {branch.format('t', 2)}, else_branch = {branch.format('e', 3)}>"
    net = sonnx.SONNXModel(parsed(f"g (float[6, 32] x, bool c) => (float[6, 32] y) {{ {text} }}"))
    net.eval()
    assert sorted(x.data.item() for x in net.get_params().values()) == [2, 3]
    for flag, factor in (True, 2), (False, 3):
        np.testing.assert_array_equal(
            run_onnxruntime(exported(net), FEED | {"c": np.array(flag)})[0], factor * X
        )


def test_a_gradient_is_not_taken_from_another_draw():
    text = """g (float[2] x, bool c) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] a) { r = RandomNormalLike(x)  s = Mul(r, x)  a = Mul(s, w) },
        else_branch = e () => (float[2] b) { b = Neg(x) }> }"""
    net = sonnx.SONNXModel(parsed(text, w=normal(0, 2)))
    with pytest.raises(sonnx_q.UnsupportedError, match="give it a seed"):
        train(net, {"x": normal(1, 2), "c": np.array(True)})
