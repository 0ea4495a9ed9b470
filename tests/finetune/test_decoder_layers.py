"""Experts, linear attention and their like train through their parts, and are exported whole."""

import numpy as np
import onnx
import pytest

import sonnx_q
from sonnx_q import autograd, sonnx
from sonnx_q.tensor import Tensor
from tests.finetune.fused_models import tensors, train
from tests.finetune.test_fused import spelled
from tests.ops.cases import Case, normal
from tests.ops.contrib.layers import assert_near
from tests.ops.contrib.oracle import ms, with_weights
from tests.ops.contrib.test_bnb4 import bnb4
from tests.ops.contrib.test_experts import SWIGLU, moe, qmoe
from tests.ops.contrib.test_recurrent_state import attention, convolution, delta_net
from tests.support import HAS_OPSET_29, needs_onnx_1_24, run_onnxruntime
from tests.tools_support import weights
from tests.training import fresh_mode as fresh_mode

LAYERS = pytest.mark.parametrize(
    ("case", "fed"),
    [
        (moe(k=2, **SWIGLU), (0, 1)),
        (qmoe(has_zeros=True)[0], (0, 1)),
        (bnb4(normal(3, 64), 64, 8, 32), (0,)),
        (attention(heads=(2, 2, 4)), range(6)),
        (delta_net(gate_activation="softplus", qk_l2_norm=1), (0, 1, 2, 4, 5, 6)),
        (convolution(activation="silu", dilation=2), (0, 3)),
        (ms("GatedRMSNorm", normal(3, 8), normal(4), normal(3, 8, seed=1)), (0, 2)),
    ],
    ids=lambda x: getattr(x, "op_type", ""),
)


def exported(net, feed, **options):
    net.eval()
    xs = tensors(feed)
    ys = net(*xs)
    return sonnx_q.to_onnx(xs, ys, **options), [y.data for y in ys]


def nodes_of(model):
    """Without the absent inputs at their ends."""
    return [(*node[:3], ",".join(node[3]).rstrip(","), node[4]) for node in spelled(model)]


@LAYERS
def test_the_node_comes_back(case, fed):
    model, feed = with_weights(case, fed)
    back, _ = exported(sonnx.SONNXModel(model), feed)
    assert nodes_of(back) == nodes_of(model)
    np.testing.assert_equal(weights(back), weights(model))


@LAYERS
def test_the_parts_are_standard_operators(case, fed):
    model, feed = with_weights(case, fed)
    if case.op_type == "QMoE" and not HAS_OPSET_29:
        with pytest.raises(sonnx_q.UnsupportedError, match=r"Unpack, which needs onnx 1\.24"):
            exported(sonnx.SONNXModel(model), feed, decompose=True)
        return
    parts, _ = exported(sonnx.SONNXModel(model), feed, decompose=True)
    onnx.checker.check_model(parts, full_check=True)
    assert [x.domain for x in parts.opset_import] == [""]
    for actual, expected in zip(sonnx_q.run_model(parts, feed), run_onnxruntime(model, feed), strict=True):
        assert_near(actual, expected)


@LAYERS
def test_gradients_against_differences_in_onnxruntime(case, fed):
    model, feed = with_weights(case, fed)
    net, xs = sonnx.SONNXModel(model), [Tensor(data=x, stores_grad=True) for x in feed.values()]
    net.train()
    y = net.forward(*xs)[0]
    dy = normal(*y.shape, seed=5)
    found = autograd.gradients(y, Tensor(data=dy))
    for name, x in zip(feed, xs, strict=True):
        step = normal(*x.shape, seed=6) / 2048
        ahead, behind = (run_onnxruntime(model, feed | {name: feed[name] + s})[0] for s in (step, -step))
        terms = (ahead - behind).astype(float) * dy / 2
        assert (found[id(x)].data * step).sum() == pytest.approx(
            terms.sum(), abs=0.01 * np.linalg.norm(terms)
        )


def test_trained_experts_are_exported_in_their_node():
    model, feed = with_weights(moe(k=2, **SWIGLU), (0, 1))
    back, [y] = exported(train(sonnx.SONNXModel(model), feed), feed)
    assert nodes_of(back) == nodes_of(model)
    assert not any(np.array_equal(x, weights(model)[name]) for name, x in weights(back).items())
    assert_near(y, run_onnxruntime(back, feed)[0])


@pytest.mark.parametrize("case", [attention(), convolution()], ids=lambda case: case.op_type)
@needs_onnx_1_24
def test_the_standard_nodes_come_back(case):
    model, feed = Case(case.op_type, *case.inputs, opset=29, outputs=2, **case.attributes).model()
    assert nodes_of(exported(sonnx.SONNXModel(model), feed)[0]) == nodes_of(model)
