import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import sonnx_q
from sonnx_q import InputError, UnsupportedError, autograd, layer, sonnx
from sonnx_q.finetune.merge import moved_codes
from sonnx_q.finetune.stored import is_untouched
from sonnx_q.tensor import Tensor
from tests.finetune import fused_models
from tests.finetune.fused_models import tensors
from tests.finetune.test_round_trip import built, step
from tests.support import model_of, run_onnxruntime
from tests.tools_support import normal
from tests.training import fresh_mode as fresh_mode

CODES = np.random.default_rng(0).integers(-8, 8, (32, 32))
SCALES = np.abs(normal(2, 32)) / 50 + 0.01
WEIGHT = (CODES * np.repeat(SCALES, 16, 0)).astype("f")
X = normal(6, 32, seed=5)


def two_layers(second, opset=21, **weights):
    text = f"g (float[n, 32] x) => (float[n, 32] y) {{ h = MatMul(x, first)  {second} }}"
    return built(text, opset, first=np.eye(32, dtype="f"), **weights)


def nbits():
    nibbles = (CODES.T + 8).astype(np.uint8).reshape(32, 2, 8, 2)
    weights = {
        "first": np.eye(32, dtype="f"),
        "w": nibbles[..., 0] | nibbles[..., 1] << 4,
        "s": SCALES.T.copy(),
    }
    sizes = {"K": 32, "N": 32, "block_size": 16, "domain": "com.microsoft"}
    nodes = [helper.make_node("MatMul", ["x", "first"], ["h"])]
    return model_of(
        [*nodes, helper.make_node("MatMulNBits", ["h", "w", "s"], ["y"], **sizes)], {"x": X}, weights=weights
    )


BLOCKS = "d = DequantizeLinear<axis = {}, block_size = 16>(w, s)"
INT4 = CODES.astype(ml_dtypes.int4)
BRANCH = "() => (float[n, 32] r) { d = DequantizeLinear<axis = 0, block_size = 16>(w, s)  r = MatMul(h, d) }"
MODELS = {
    "float": two_layers("y = MatMul(h, w)", w=WEIGHT),
    "float Gemm": two_layers("y = Gemm<transB = 1>(h, w)", 13, w=WEIGHT.T.copy()),
    "int4": two_layers(f"{BLOCKS.format(0)}  y = MatMul(h, d)", w=INT4, s=SCALES),
    "int4 Gemm": two_layers(
        f"{BLOCKS.format(1)}  y = Gemm<transB = 1>(h, d)", w=INT4.T.copy(), s=SCALES.T.copy()
    ),
    "int8 turned": two_layers(
        f"{BLOCKS.format(1)}  t = Transpose(d)  y = MatMul(h, t)", w=CODES.T.astype("b"), s=SCALES.T.copy()
    ),
    "MatMulNBits": nbits(),
    "If": two_layers(
        f"y = If(c) <then_branch = t {BRANCH}, else_branch = e {BRANCH}>", w=INT4, s=SCALES, c=np.array(True)
    ),
}


def adapted(model, **options):
    net = sonnx.SONNXModel(model).add_lora(4, 8, **options)
    net.set_params(
        {name: normal(*x.shape, seed=i) / 20 for i, (name, x) in enumerate(net.get_params().items())}
    )
    return net, {name: x.data for name, x in net.get_params().items()}


@pytest.mark.parametrize("name", MODELS)
def test_results_and_gradients_by_the_formula(name):
    net, p = adapted(MODELS[name])
    assert list(p) == ["first.lora_A", "first.lora_B", "w.lora_A", "w.lora_B"]
    a, b, c, d = p.values()
    h, second = X + 2 * X @ a @ b, WEIGHT + 2 * c @ d
    net.train()
    [y] = net.forward(Tensor(data=X))
    np.testing.assert_allclose(y.data, h @ second, 1e-4, 1e-5)
    dy = normal(6, 32, seed=9)
    dh, found = dy @ second.T, {x.name: gradient.data for x, gradient in autograd.backward(y, dy)}
    wanted = [2 * X.T @ dh @ b.T, 2 * (X @ a).T @ dh, 2 * h.T @ dy @ d.T, 2 * (h @ c).T @ dy]
    for key, gradient in zip(p, wanted, strict=True):
        np.testing.assert_allclose(found[key], gradient, 1e-3, 1e-5)
    assert ("w" in net.sg_ir.tensor_map) == name.startswith("float")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("has_head", [False, True])
def test_adapters_are_exported_beside_the_codes(name, has_head):
    (net, _), x = adapted(MODELS[name]), Tensor(data=X)
    [y] = net.forward(x)
    y = layer.Linear(3)(y) if has_head else y
    out = sonnx_q.to_onnx([x], [y])
    np.testing.assert_allclose(run_onnxruntime(out, {"x": X})[0], y.data, 1e-4, 1e-5)
    stored = {each.name: numpy_helper.to_array(each) for each in out.graph.initializer}
    for each in MODELS[name].graph.initializer:
        np.testing.assert_array_equal(stored[each.name], numpy_helper.to_array(each), strict=True)
    again = sonnx.SONNXModel(out).add_lora(2, targets="w*")
    assert list(again.get_params()) == ["w_1.lora_A", "w_1.lora_B"]


@pytest.mark.parametrize("name", MODELS)
def test_merging(name):
    (net, p), x = adapted(MODELS[name], targets="w"), Tensor(data=np.eye(32, dtype="f")[:6])
    net.set_params({"w.lora_B": p["w.lora_B"] * 3})
    out = sonnx_q.to_onnx([x], net.merge_lora().forward(x))
    assert [node.op_type for node in out.graph.node] == [node.op_type for node in MODELS[name].graph.node]
    [rows], wanted = run_onnxruntime(out, {"x": x.data}), (WEIGHT + 6 * p["w.lora_A"] @ p["w.lora_B"])[:6]
    if name.startswith("float"):
        np.testing.assert_allclose(rows, wanted, 1e-5, 1e-6)
    else:
        assert np.all((np.abs(rows - wanted) < SCALES[0]) | (np.abs(wanted) > 7 * SCALES[0]))
        assert np.linalg.norm(rows - wanted) < 0.8 * np.linalg.norm(WEIGHT[:6] - wanted)


@pytest.mark.parametrize(
    ("dtype", "code", "mean"), [("int4", 2, 2.1), ("int4", 7, 7), ("float4_e2m1fn", 4, 4.1)]
)
def test_a_small_update_survives_on_average(dtype, code, mean):
    codes = np.full(100_000, code).astype(getattr(ml_dtypes, dtype))
    moved = moved_codes(codes, np.float32(0.1))
    assert moved.dtype == codes.dtype
    assert moved.astype(float).mean() == pytest.approx(mean, abs=0.005)


def test_the_largest_updates_move_their_codes():
    """The squares sum to 0.41, which one move along 0.4 makes up."""
    steps = np.float32([0.1, -0.4, 0.2, 0, -0.3, 0.2, 0.2, -0.1, 0.1, 0.1])
    moved = moved_codes(np.full(10, -8, ml_dtypes.int4) + np.arange(10).astype(ml_dtypes.int4), steps)
    assert moved.astype(int).tolist() == [-8, -8, -6, -5, -4, -3, -2, -1, 0, 1]


def test_a_decoder_starts_as_it_was_and_makes_no_float_weights():
    model, feed = fused_models.decoder()
    net, xs = sonnx.SONNXModel(model), tensors(feed)
    masters = [net.sg_ir.tensor_map[name] for name in net.sg_ir._imported.master_names()]
    net.add_lora().freeze("qkv0")
    assert list(net.get_params()) == ["qkv1.lora_A", "qkv1.lora_B"]
    np.testing.assert_allclose(net.forward(*xs)[0].data, run_onnxruntime(model, feed)[0], 1e-3, 1e-4)
    assert [is_untouched(x) for x in masters] == [True] * 3


def test_a_tied_table_gets_an_adapter_only_by_name_and_cannot_merge_it():
    second = "e = Gather(w, rows)  a = Add(h, e)  y = MatMul(a, w)"
    model = two_layers(second, w=WEIGHT, rows=np.array([1]))
    assert list(sonnx.SONNXModel(model).add_lora().get_params()) == ["first.lora_A", "first.lora_B"]
    with pytest.raises(UnsupportedError, match="'w' cannot be merged: other nodes read"):
        sonnx.SONNXModel(model).add_lora(targets="w").merge_lora()


def test_half_precision_with_small_gradients():
    body = f"h = MatMul(x, first)  {BLOCKS.format(0)}  y = MatMul(h, d)"
    text = f"g (float16[n, 32] x) => (float16[n, 32] y) {{ {body} }}"
    model = built(text, 21, first=np.eye(32, dtype="e"), w=INT4, s=SCALES.astype("e"))
    net, p = adapted(model, targets="first")
    net.train()
    dy = normal(6, 32) * 1e-9
    found = {x.name: g.data for x, g in autograd.backward(net.forward(Tensor(data=X.astype("e")))[0], dy)}
    wanted = 2 * (X @ p["first.lora_A"]).T @ dy @ WEIGHT.T
    assert np.linalg.norm(found["first.lora_B"] - wanted) < 0.01 * np.linalg.norm(wanted)


def test_what_was_trained_before_is_kept():
    net, x = sonnx.SONNXModel(MODELS["MatMulNBits"]), Tensor(data=X)
    step(net, x, rate=1)
    [before] = net(x)
    assert np.abs(before.data - X @ WEIGHT).max() > 0.1
    np.testing.assert_allclose(net.add_lora()(x)[0].data, before.data, 1e-4, 1e-5)


def test_adapters_alone_pickles_and_copies(tmp_path):
    (net, _), x, path = adapted(MODELS["int4"], targets="node 2"), Tensor(data=X), tmp_path / "lora.npz"
    net.save_lora(path)
    assert sorted(np.load(path)) == ["alpha", "w.lora_A", "w.lora_B"]
    fresh = sonnx.SONNXModel(MODELS["int4"])
    for other in (fresh.load_lora(path), pickle.loads(pickle.dumps(net)), copy.deepcopy(net)):
        np.testing.assert_array_equal(other.forward(x)[0].data, net.forward(x)[0].data)
        assert other.get_params().keys() == net.get_params().keys()
    with pytest.raises(InputError, match=r"has \(32, 4\) for 'w.lora_A', and the model \(32, 8\)"):
        sonnx.SONNXModel(MODELS["int4"]).add_lora(targets="w").load_lora(path)
    path.write_bytes(b"PK")
    with pytest.raises(InputError, match="cannot read adapters"):
        net.load_lora(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net.add_lora(0), "rank is 0"),
        (lambda net: net.add_lora(alpha=-1), "alpha is -1"),
        (lambda net: net.add_lora(targets="q_proj"), "'q_proj' matches no linear layer"),
        (lambda net: net.add_lora().add_lora(), "adapters already"),
        (lambda net: net.merge_lora(), "no adapters"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call(sonnx.SONNXModel(MODELS["float"]))


def test_merging_into_a_gemm_that_scales():
    net, p = adapted(two_layers("y = Gemm<alpha = 0.25>(h, w)", w=WEIGHT), targets="w")
    [rows] = net.merge_lora().forward(Tensor(data=np.eye(32, dtype="f")))
    np.testing.assert_allclose(rows.data, WEIGHT / 4 + 2 * p["w.lora_A"] @ p["w.lora_B"], 1e-5, 1e-6)
