"""Each function is held to a NumPy formula, to ONNX Runtime on its export, and to finite differences."""

import math

import numpy as np
import pytest

from sonnx_q import InputError, autograd, singa_wrap, tensor
from sonnx_q import autograd as ag
from sonnx_q.tensor import Tensor
from tests.training import check_file, check_gradients, exported, noise, parameter
from tests.training import fresh_mode as fresh_mode

X = np.random.default_rng(1).uniform(0.1, 0.9, (2, 3, 4)).astype(np.float32)
M = X[0] - np.float32(0.5)
LABELS, HOT = np.array([3, 0, 1], np.int32), np.eye(4, dtype=np.float32)[[3, 0, 1]]
IMAGE = X.reshape(1, 4, 2, 3)
erf = np.vectorize(math.erf)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


SAME_NAME = (
    "abs exp log sqrt sign negative reciprocal ceil floor "
    "sin cos tan sinh cosh tanh asin acos atan asinh atanh"
)
CASES = {
    **{name: (getattr(ag, name), X, getattr(np, name)) for name in SAME_NAME.split()},
    "acosh": (ag.acosh, X + 1, np.acosh),
    "erf": (ag.erf, M, erf),
    "relu": (ag.relu, M, lambda x: x * (x > 0)),
    "sigmoid": (ag.sigmoid, M, lambda x: 1 / (1 + np.exp(-x))),
    "silu": (ag.silu, M, lambda x: x / (1 + np.exp(-x))),
    "gelu": (ag.gelu, M, lambda x: x * (1 + erf(x / 2**0.5)) / 2),
    "softplus": (ag.softplus, M, lambda x: np.log1p(np.exp(x))),
    "softsign": (ag.softsign, M, lambda x: x / (1 + abs(x))),
    "leakyrelu": (lambda x: ag.leakyrelu(x, 0.3), M, lambda x: np.maximum(x, 0.3 * x)),
    "prelu": (lambda x: ag.prelu(x, Tensor(data=X[1])), M, lambda x: np.maximum(x, X[1] * x)),
    "elu": (ag.elu, M, lambda x: np.where(x > 0, x, np.expm1(x))),
    "selu": (ag.selu, M, lambda x: 1.0507 * np.where(x > 0, x, 1.67326 * np.expm1(x))),
    "hardsigmoid": (lambda x: ag.hardsigmoid(x, 2, 0.25), M, lambda x: np.clip(2 * x + 0.25, 0, 1)),
    "clip above": (lambda x: ag.clip(x, max=0.1), M, lambda x: np.minimum(x, 0.1)),
    "pow": (lambda x: ag.pow(x, x), X, lambda x: x**x),
    "mean": (lambda x: ag.mean(x, x * x, x), X, lambda x: (2 * x + x * x) / 3),
    "max": (lambda x: ag.max(x, -x), M, abs),
    "logic": (lambda x: x * ag._xor(x > 0, ag._not(x < 0.2)), M, lambda x: x * ((x > 0) & (x < 0.2))),
    "where": (lambda x: ag.where(x, -x, HOT), M, lambda x: np.where(HOT, x, -x)),
    "softmax": (ag.softmax, X, lambda x: softmax(x, (1, 2))),
    "softmax last": (lambda x: ag.softmax(x, 2), X, lambda x: softmax(x, 2)),
    "add_bias": (lambda x: ag.add_bias(x, x[:, 0], 1), M, lambda x: x + x[:, :1]),
    "gemm": (lambda x: ag.gemm(x, x, x[:, 0], 2, 3, 0, 1), M, lambda x: 2 * x @ x.T + 3 * x[:, 0]),
    "cossim": (
        lambda x: ag.cossim(x, Tensor(data=HOT)),
        M,
        lambda x: (x * HOT).sum(1) / np.linalg.norm(x, axis=1),
    ),
    "reshape": (lambda x: ag.reshape(x, (0, -1, 2)), X, lambda x: x.reshape(2, 6, 2)),
    "flatten": (lambda x: ag.flatten(x, 2), X, lambda x: x.reshape(6, 4)),
    "transpose": (lambda x: ag.transpose(x, (2, 0, 1)), X, lambda x: x.transpose(2, 0, 1)),
    "cat": (lambda x: ag.cat([x, x * x], 1), X, lambda x: np.concatenate([x, x * x], 1)),
    "squeeze": (lambda x: ag.squeeze(ag.unsqueeze(x, [0, 2])), X, lambda x: x),
    "unsqueeze": (ag.unsqueeze, X, lambda x: x[..., None]),
    "slice": (lambda x: ag.slice(x, [1, 0], [3, 4], [1, 2], [1, 2]), X, lambda x: x[:, 1:3, ::2]),
    "split": (lambda x: ag.split(x, 2, [1, 3])[1], X, lambda x: x[..., 1:]),
    "split evenly": (lambda x: ag.split(x, 2, None, 2)[0], X, lambda x: x[..., :2]),
    "gather": (lambda x: ag.gather(x, 1, [2, 2, 0]), X, lambda x: x[:, [2, 2, 0]]),
    "embedding": (lambda x: ag.embedding(Tensor(data=[[1.0, 1.0]]), x), M, lambda x: x[[[1, 1]]]),
    "tile": (lambda x: ag.tile(x, [2, 3]), X, lambda x: np.tile(x, [2, 3])),
    "tile further": (lambda x: ag.tile(x, [2, 1, 2]), M, lambda x: np.tile(x, [2, 1, 2])),
    "expand": (lambda x: ag.expand(x, (2, 1, 1)), M, lambda x: np.stack([x, x])),
    "pad": (
        lambda x: ag.pad(x, "constant", [1, 0, 0, 2], 7),
        M,
        lambda x: np.pad(x, [(1, 0), (0, 2)], constant_values=7),
    ),
    "reflect": (
        lambda x: ag.pad(x, "reflect", [1, 0, 0, 2]),
        M,
        lambda x: np.pad(x, [(1, 0), (0, 2)], "reflect"),
    ),
    "upsample": (
        lambda x: ag.upsample(x, "nearest", [1, 1, 2, 3]),
        IMAGE,
        lambda x: x.repeat(2, 2).repeat(3, 3),
    ),
    "depth": (
        lambda x: ag.space_to_depth(ag.depth_to_space(x, 2, "CRD"), 2, "CRD"),
        X.reshape(1, 8, 1, 3),
        lambda x: x,
    ),
    "reduce_sum": (lambda x: ag.reduce_sum(x, [0, 2], 0), X, lambda x: x.sum((0, 2))),
    "reduce_mean": (ag.reduce_mean, X, lambda x: x.mean(keepdims=True)),
    "globalaveragepool": (ag.globalaveragepool, IMAGE, lambda x: x.mean((2, 3), keepdims=True)),
    "onehot": (lambda x: x * ag.onehot(-1, Tensor(data=LABELS), 4, [2, 5]), M, lambda x: x * (2 + 3 * HOT)),
    "constant_of_shape": (lambda x: x * ag.constant_of_shape(ag.shape(x), 2), M, lambda x: 2 * x),
    "labels": (
        lambda x: ag.softmax_cross_entropy(x, LABELS),
        M,
        lambda x: [-(HOT * np.log(softmax(x, 1))).sum() / 3],
    ),
    "one-hot": (
        lambda x: ag.softmax_cross_entropy(x, HOT.astype(np.int32)),
        M,
        lambda x: [-(HOT * np.log(softmax(x, 1))).sum() / 3],
    ),
    "mse_loss": (lambda x: ag.mse_loss(x, HOT), M, lambda x: [((x - HOT) ** 2).mean()]),
    "cross_entropy": (lambda x: ag.cross_entropy(x, HOT), X[0], lambda x: [-(HOT * np.log(x)).sum() / 3]),
    "binary_cross_entropy": (
        lambda x: ag.binary_cross_entropy(x, HOT),
        X[0],
        lambda x: [-np.log(np.where(HOT, x, 1 - x) + 1e-4).sum() / 3],
    ),
    "ranking_loss": (lambda x: ag.ranking_loss(x, -x), M, lambda x: [np.maximum(0.2 - 2 * x, 0).sum() / 3]),
}


@pytest.mark.parametrize(("function", "values", "formula"), CASES.values(), ids=CASES)
def test_function(function, values, formula):
    x = parameter(values)
    y = function(x)
    np.testing.assert_allclose(y.data, np.float32(formula(values)), 1e-5, 1e-6, strict=True)
    check_file(exported([x], [y]), [x], [y])
    check_gradients(lambda: function(x) + 0 * tensor.sum(x), [x])


def test_the_two_roundings():
    x = Tensor(data=[-2.5, -0.4, 0.5, 1.5, 2.5, 2.6])
    assert ag.round(x).data.tolist() == [-3, 0, 1, 2, 3, 3]
    assert ag.rounde(x).data.tolist() == [-2, 0, 0, 2, 2, 3]


def test_class_forms_return_tuples():
    x = Tensor(data=M)
    [stacked] = ag.Concat(1)(x, x)
    assert ag.Reshape((2, -1))(*ag.ReLU()(stacked))[0].shape == (2, 12)
    np.testing.assert_allclose(ag.Gemm(2.0, 1.0, 0, 1)(x, x)[0].data, 2 * M @ M.T, 1e-6)
    assert float(ag.MeanSquareError(x)(x + 2)[0]) == pytest.approx(4)
    assert len(ag.Split(1, [1, 3])(x)) == 2
    with pytest.raises(InputError, match=r"Reshape takes \(shape\)"):
        ag.Reshape(1, 2)
    assert all(getattr(autograd, name) is not None for name in autograd.__all__)


def test_handles():
    x, w = noise(1, 2, 4, 4), tensor.ones((1, 2, 2, 2))
    y = ag.conv2d(
        singa_wrap.ConvHandle(x.data, (2, 2), (2, 2), (0, 0), 2, 1, False), x, w, None, (0, 0, 2, 0)
    )
    means = ag.pooling_2d(singa_wrap.PoolingHandle(x.data, (2, 2), (2, 2), (0, 0), False), x)
    assert not y.data[..., 0].any()
    np.testing.assert_allclose(y.data[:, 0, :, 1:], 4 * means.data.sum(1), 1e-5)


@pytest.mark.parametrize("drop", [lambda x: ag.dropout(x, ratio=0.2), lambda x: ag.dropout(x, 0.2)])
def test_dropout_keeps_the_mean(drop):
    x = parameter(np.ones(5000, np.float32))
    assert (drop(x).data == 1).all()
    autograd.training = True
    y = drop(x)
    assert set(y.data.tolist()) == {0, 1.25}
    assert y.data.mean() == pytest.approx(1, abs=0.03)
    assert (drop(x).data != y.data).any()
    assert autograd.gradients(tensor.sum(y))[id(x)].data.tolist() == y.data.tolist()


def test_attention_with_shared_heads_a_cache_and_a_mask():
    q, k, v = (parameter(noise(2, heads, length, 4)) for heads, length in [(4, 3), (2, 5), (2, 5)])
    mask = Tensor(data=np.arange(5) != 1)
    scores = q.data @ k.data.repeat(2, 1).mT / 2
    weights = softmax(np.where(np.tri(3, 5, 2, bool) & mask.data, scores, -np.inf), -1)
    y = ag.attention(q, k, v, mask, is_causal=True)
    np.testing.assert_allclose(y.data, weights @ v.data.repeat(2, 1), atol=1e-6)
    check_file(exported([q, k, v], [y]), [q, k, v], [y])
    check_gradients(lambda: ag.attention(q, k, v, mask, is_causal=True), [q, k, v])


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda x: ag.softmax_cross_entropy(x, [0, 1, 4]), "label 4 is not one of the 4 classes"),
        (lambda x: ag.softmax_cross_entropy(x, [0, 1]), r"the target has shape \(2,\)"),
        (lambda x: ag.mse_loss(x, M[0]), r"the target has shape \(4,\)"),
    ],
)
def test_bad_targets(loss, message):
    with pytest.raises(InputError, match=message):
        loss(Tensor(data=M))
