"""Losses. Each has shape (1,), as in SINGA, and no gradient flows into a target."""

from typing import Any

from sonnx_q.eager.tensor import Tensor, as_tensor, call, whole
from sonnx_q.errors import InputError
from sonnx_q.functional.elementwise import log, relu
from sonnx_q.functional.shapes import reduce_mean, reduce_sum

_LEAST_PROBABILITY = 1e-4


def _target(t: Any, x: Tensor) -> Tensor:
    target = as_tensor(t, x.data.dtype)
    if target.ndim() != x.ndim() or any(m not in (1, n) for m, n in zip(target.shape, x.shape, strict=True)):
        if [n for n in target.shape if n != 1] != [n for n in x.shape if n != 1]:
            raise InputError(f"the target has shape {target.shape}; expected {x.shape}")
        target = target.reshape(call("Shape", x))
    return target if target.creator is None and not target.stores_grad else target.detach()


def _per_sample(terms: Tensor) -> Tensor:
    return reduce_mean(reduce_sum(terms.reshape([0, -1]), 1, keepdims=0))


def softmax_cross_entropy(x: Tensor, t: Any) -> Tensor:
    """The mean over rows; classes are the last axis. `t` has a label, or a weight per class, for each row."""
    t, classes = as_tensor(t), x.shape[-1]
    rows = x if x.ndim() == 2 else x.reshape([-1, classes])
    if t.shape == x.shape:
        weights = _target(t if x.ndim() == 2 else t.reshape([-1, classes]), rows)
        return -_per_sample(weights / reduce_sum(weights, 1) * call("LogSoftmax", rows))
    if t.size() != rows.shape[0]:
        raise InputError(f"the target has shape {t.shape}; expected {x.shape[:-1]} or {x.shape}")
    labels = whole(t if t.ndim() == 1 else t.reshape([-1]))
    if (wrong := labels.data[(labels.data < 0) | (labels.data >= classes)]).size:
        raise InputError(f"label {wrong[0]} is not one of the {classes} classes")
    return call("SoftmaxCrossEntropyLoss", rows, labels).reshape([1])


def mse_loss(x: Tensor, t: Any) -> Tensor:
    """The mean over all elements."""
    error = x - _target(t, x)
    return reduce_mean(error * error).reshape([1])


def cross_entropy(x: Tensor, t: Any) -> Tensor:
    """`x` holds probabilities, and `t` a weight for each."""
    target = _target(t, x)
    # A class without weight counts for nothing, even if its probability is 0.
    return -_per_sample(target * log(x + (target == 0)))


def binary_cross_entropy(x: Tensor, t: Any) -> Tensor:
    """`x` holds probabilities. The sum over a sample, and the mean over samples."""
    target = _target(t, x)
    return -_per_sample(target * log(x + _LEAST_PROBABILITY) + (1 - target) * log(1 - x + _LEAST_PROBABILITY))


def ranking_loss(pos: Tensor, neg: Tensor, M: float = 0.2) -> Tensor:
    """By how much `pos` fails to lead `neg` by the margin `M`."""
    return _per_sample(relu(neg - pos + M))
