"""Losses."""

from typing import Any

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array
from sonnx_q.kernels.formulas import fused
from sonnx_q.ops.arguments import check_choice, check_rank, check_shape
from sonnx_q.ops.registry import Gradients, operator
from sonnx_q.ops.softmax import log_softmax


def _targets(
    x: Array, labels: Array, weights: Array | None, ignore_index: int | None
) -> tuple[Array, Array, Array]:
    """Each sample's class, whether it counts, and its weight; all with an axis of 1 for the classes."""
    check_rank("the scores", x, 2)
    check_shape("the labels", labels, (len(x), *x.shape[2:]))
    check_shape("the weights", weights, x.shape[1:2])
    counted = np.expand_dims(labels != ignore_index, 1)
    classes = np.where(counted, np.expand_dims(labels, 1), 0)
    if (wrong := (classes < 0) | (classes >= x.shape[1])).any():
        raise InputError(f"label {classes[wrong][0]} is out of range for {x.shape[1]} classes")
    return (
        classes,
        counted,
        counted.astype(x.dtype) if weights is None else np.where(counted, weights[classes], 0),
    )


@operator("NegativeLogLikelihoodLoss", widen=True)
def negative_log_likelihood(
    x: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    classes, counted, factors = _targets(x, labels, weights, ignore_index)
    losses = np.where(counted, -np.take_along_axis(x, classes, 1) * factors, 0)[:, 0]
    return losses if reduction == "none" else losses.sum() / (factors.sum() if reduction == "mean" else 1)


def _sample_gradients(
    dy: Array,
    y: Array,
    x: Array,
    labels: Array,
    weights: Array | None,
    ignore_index: int | None,
    reduction: str,
) -> tuple[Array, Array, Array | None]:
    """Each sample's class, the gradient of its log-probability, and the gradient of the class weights."""
    classes, counted, factors = _targets(x, labels, weights, ignore_index)
    share = dy[:, None] if reduction == "none" else dy / factors.sum() if reduction == "mean" else dy
    dweights = None
    if weights is not None:
        terms = share * (-np.take_along_axis(x, classes, 1) - (y if reduction == "mean" else 0))
        dweights = np.bincount(classes[counted], terms[counted], len(weights)).astype(dy.dtype)
    return classes, np.where(counted, -share * factors, 0), dweights


@negative_log_likelihood.gradient
def _(
    dy: Array, y: Array, x: Array, labels: Array, weights: Array | None = None, **attributes: Any
) -> Gradients:
    classes, slopes, dweights = _sample_gradients(dy, y, x, labels, weights, **attributes)
    dx = np.zeros_like(x)
    np.put_along_axis(dx, classes, slopes, 1)
    return [dx, None, dweights]


@operator("SoftmaxCrossEntropyLoss", widen=True)
def softmax_cross_entropy(
    x: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Array, Array]:
    check_rank("the scores", x, 2)
    logs = log_softmax(x, axis=1)
    return negative_log_likelihood(
        logs, labels, weights, ignore_index=ignore_index, reduction=reduction
    ), logs


@fused
def _scaled_probabilities(logs: Array, factor: Array) -> Array:
    return np.exp(logs) * factor


@softmax_cross_entropy.gradient
def _(
    dy: tuple[Array | None, ...],
    y: tuple[Array, ...],
    x: Array,
    labels: Array,
    weights: Array | None = None,
    **attributes: Any,
) -> Gradients:
    dloss, dlogs = (*dy, None)[:2]
    logs = y[1] if len(y) > 1 and y[1] is not None else log_softmax(x, axis=1)
    dloss = np.zeros_like(y[0]) if dloss is None else dloss
    classes, slopes, dweights = _sample_gradients(dloss, y[0], logs, labels, weights, **attributes)
    factor = -slopes if dlogs is None else -slopes - dlogs.sum(1, keepdims=True)
    dx = _scaled_probabilities(logs, factor.astype(logs.dtype))
    np.put_along_axis(dx, classes, np.take_along_axis(dx, classes, 1) + slopes, 1)
    return [dx if dlogs is None else dx + dlogs, None, dweights]
