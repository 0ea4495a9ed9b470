"""Normalizations, losses and Dropout."""

import numpy as np
import pytest

from sonnx_q.ops.registry import find
from tests.ops.cases import (
    Case,
    check_against_onnxruntime,
    check_refused,
    floats,
    ints,
    normal,
    positive,
    table,
)

X, SCALE, BIAS = normal(2, 4, 3, 5), normal(4), normal(4, seed=1)
STATISTICS = normal(4, seed=2), positive(4)
LABELS = ints(0, 3, -100, 1, 2, 3).reshape(2, 3)


@table(
    *(
        Case("BatchNormalization", x, SCALE, BIAS, *STATISTICS, opset=n)
        for x in (X, normal(3, 4))
        for n in (7, 9, 15)
    ),
    Case("BatchNormalization", X, SCALE, BIAS, *STATISTICS, training_mode=1, momentum=0.7, outputs=3),
    Case(
        "BatchNormalization",
        X,
        *(normal(4, 3, 5, seed=s) for s in range(3)),
        positive(4, 3, 5),
        opset=7,
        spatial=0,
    ),
    Case("LayerNormalization", X, normal(3, 5), normal(3, 5, seed=1), axis=-2, outputs=3),
    Case("LayerNormalization", X.astype(np.float16), normal(5, dtype=np.float16), outputs=3),
    Case("LayerNormalization", normal(0, 4), SCALE),
    Case("RMSNormalization", X, normal(5), opset=23, epsilon=0.1),
    Case("GroupNormalization", X, SCALE, BIAS, num_groups=2),
    Case("InstanceNormalization", X, SCALE, BIAS, opset=7),
    *(Case("LpNormalization", X * (normal(2, 1, 3, 5) > 0), axis=1, p=p) for p in (1, 2)),
    Case("LRN", X, size=3, alpha=0.3),
    *(
        Case(name, X[..., 0], LABELS, positive(4), ignore_index=-100, reduction=reduction)
        for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
        for reduction in ("none", "sum", "mean")
    ),
    Case("Dropout", X, opset=7, ratio=0.3),
    Case("Dropout", X, np.float32(0.3), False, outputs=2),
)
def test_matches_onnxruntime(case):
    check_against_onnxruntime(case)


def test_the_first_group_normalization_has_a_scale_for_each_group():
    groups = X.reshape(2, 2, -1).astype(np.float64)
    standard = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    y = Case("GroupNormalization", X, floats(2, 3), floats(-1, 1), num_groups=2, opset=18).run()[0]
    np.testing.assert_allclose(y, (standard * [[2], [3]] + [[-1], [1]]).reshape(X.shape), 1e-5, 1e-6)


def test_an_old_batch_normalization_trains_if_it_has_more_outputs():
    old = Case("BatchNormalization", X, SCALE, BIAS, *STATISTICS, opset=9, outputs=3).run()
    np.testing.assert_allclose(old[0].mean((0, 2, 3)), BIAS, atol=1e-6)
    np.testing.assert_allclose(old[1], 0.9 * STATISTICS[0] + 0.1 * X.mean((0, 2, 3)), atol=1e-6)


def test_a_large_mean_does_not_swamp_the_variance():
    x, ones = normal(64, 4, 16, 16) + 1000, np.ones(4, np.float32)
    variance = find("BatchNormalization")(x, ones, ones, ones, ones, momentum=0.0, training_mode=1)[2]
    np.testing.assert_allclose(variance, x.astype(np.float64).var((0, 2, 3)), 1e-5)


def test_a_near_certain_class_keeps_its_loss():
    loss = Case("SoftmaxCrossEntropyLoss", floats(0, -30).reshape(1, 2), ints(0)).run()[0]
    np.testing.assert_allclose(loss, np.exp(-30), 1e-5)


def test_dropout_drops_its_ratio_and_scales_the_rest():
    case = Case("Dropout", np.ones(10_000, np.float32), np.float32(0.75), True, outputs=2, seed=1)
    y, mask = case.run()
    assert abs(mask.mean() - 0.25) < 0.02
    np.testing.assert_array_equal(y, 4 * mask)
    np.testing.assert_array_equal(case.run()[1], mask)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("BatchNormalization", X, normal(1), BIAS, *STATISTICS), "scale has shape"),
        (Case("LayerNormalization", X, SCALE), "does not broadcast"),
        (Case("LayerNormalization", X, normal(5), axis=4), "out of range"),
        (Case("GroupNormalization", X, SCALE, BIAS, num_groups=3), "do not divide"),
        (Case("LpNormalization", X, p=3), "p is 3"),
        (Case("SoftmaxCrossEntropyLoss", X[..., 0], LABELS), "label -100"),
        (Case("SoftmaxCrossEntropyLoss", normal(2, 3), ints(1)), "labels has shape"),
        (Case("NegativeLogLikelihoodLoss", normal(1, 3), ints(1), reduction="max"), "reduction"),
        (Case("Dropout", X, np.float32(1), True), "ratio is 1"),
    ],
    ids=str,
)
def test_refuses(case, message):
    check_refused(case, message)
