"""Losses. Each has shape (1,), as in SINGA, and no gradient flows into a target."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from sonnx_q.eager.batch import loss_of
from sonnx_q.eager.tensor import Tensor, array_from, as_tensor, call, whole
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array, is_float
from sonnx_q.functional.elementwise import log, relu
from sonnx_q.functional.shapes import reduce_mean, reduce_sum
from sonnx_q.ops.training_losses import DOMAIN

_LEAST_PROBABILITY = 1e-4


P = ParamSpec("P")


def _with_target(loss: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """The result keeps the target no longer than it keeps the inputs of `x`."""

    @functools.wraps(loss)
    def wrapper(*operands: P.args, **options: P.kwargs) -> Tensor:
        with loss_of(operands[0] if operands else options.get("x")):
            return loss(*operands, **options)

    return wrapper


def _target(t: Any, x: Tensor) -> Tensor:
    target = as_tensor(t, x.data.dtype)
    if target.ndim() != x.ndim() or any(m not in (1, n) for m, n in zip(target.shape, x.shape, strict=True)):
        if [n for n in target.shape if n != 1] != [n for n in x.shape if n != 1]:
            raise InputError(f"the target has shape {target.shape}; expected {x.shape}")
        target = target.reshape(call("Shape", x))
    return target if target.creator is None and not target.stores_grad else target.detach()


def _per_sample(terms: Tensor) -> Tensor:
    return reduce_mean(reduce_sum(terms.reshape([0, -1]), 1, keepdims=0))


@_with_target
def softmax_cross_entropy(x: Tensor, t: Any) -> Tensor:
    """The cross-entropy of `softmax(x)`, as a mean over rows.

    Args:
        x: Logits, with the classes on the last axis.
        t: For each row a label, or a weight for each class.

    Raises:
        InputError: If a label is no class.

    Example:
        >>> autograd.softmax_cross_entropy(Tensor(data=[[0.0, 0.0]]), [1])  # log 2
        [0.693]
    """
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


@_with_target
def mse_loss(x: Tensor, t: Any) -> Tensor:
    """The mean of `(x - t)²` over all elements.

    Example:
        >>> autograd.mse_loss(Tensor(data=[1.0, 3.0]), [0, 0])
        [5.]
    """
    error = x - _target(t, x)
    return reduce_mean(error * error).reshape([1])


@_with_target
def cross_entropy(x: Tensor, t: Any) -> Tensor:
    """`-t log x` for probabilities `x`: the sum over a sample, and the mean over samples.

    Example:
        >>> autograd.cross_entropy(Tensor(data=[[0.5, 0.5]]), [[0, 1]])
        [0.693]
    """
    target = _target(t, x)
    # A class without weight counts for nothing, even if its probability is 0.
    return -_per_sample(target * log(x + (target == 0)))


@_with_target
def binary_cross_entropy(x: Tensor, t: Any) -> Tensor:
    """`-t log x - (1 - t) log(1 - x)` for probabilities `x`.

    It is the sum over a sample, and the mean over samples. 1e-4 is added inside each logarithm.

    Example:
        >>> autograd.binary_cross_entropy(Tensor(data=[[0.5]]), [[1]])
        [0.693]
    """
    target = _target(t, x)
    return -_per_sample(target * log(x + _LEAST_PROBABILITY) + (1 - target) * log(1 - x + _LEAST_PROBABILITY))


def ranking_loss(pos: Tensor, neg: Tensor, M: float = 0.2) -> Tensor:
    """By how much `pos` fails to lead `neg` by the margin `M`, as a mean over samples.

    Example:
        >>> autograd.ranking_loss(Tensor(data=[1.0, 1.0]), Tensor(data=[0.0, 1.0]))
        [0.1]
    """
    return _per_sample(relu(neg - pos + M))


@_with_target
def kl_divergence(x: Tensor, t: Any, temperature: float = 1.0, mask: Any = None) -> Tensor:
    """T² KL(softmax(t / T) ‖ softmax(x / T)), as a mean over rows: the loss for distillation.

    Args:
        x: The student's logits, with the classes on the last axis.
        t: The teacher's.
        temperature: T. The factor T² keeps the gradient's size as it changes.
        mask: A weight for each row.

    Example:
        >>> autograd.kl_divergence(Tensor(data=[[0.0, 0.0]]), [[0.0, 100.0]])  # log 2
        [0.693]
    """
    if not 0 < temperature < math.inf:
        raise InputError(f"the temperature is {temperature}; expected a positive number")
    if not x.ndim() or not x.size() or not is_float(x.data.dtype):
        raise InputError(
            f"expected float logits with classes on the last axis, not {x.data.dtype}{list(x.shape)}"
        )
    if (shape := array_from(t).shape) != x.shape:
        raise InputError(f"the teacher's logits have shape {shape}, and the student's {x.shape}")
    weights = np.ones(x.shape[:-1]) if mask is None else array_from(mask).astype(np.float64)
    if weights.shape != x.shape[:-1]:
        raise InputError(f"the mask has shape {weights.shape}; expected {x.shape[:-1]}")
    if not (weights >= 0).all() or not 0 < weights.sum() < math.inf:
        raise InputError("the mask needs finite weights, of which none is negative and not all are 0")
    rows = (y.reshape([-1, x.shape[-1]]) for y in (x, _target(t, x)))
    shares = weights.ravel() / weights.sum()
    return call("KLDivergence", *rows, shares, domain=DOMAIN, temperature=float(temperature))


def _lengths(name: str, given: Any, default: Any, least: int) -> Array:
    lengths = whole(default if given is None else given).data
    if lengths.shape != np.shape(default) or ((lengths < least) | (lengths > default)).any():
        raise InputError(
            f"{name} is {lengths.tolist()}; expected for each sample from {least} to {list(default)}"
        )
    return lengths


@_with_target
def ctc_loss(
    x: Tensor, t: Any, input_lengths: Any = None, target_lengths: Any = None, blank: int = 0
) -> Tensor:
    """Connectionist temporal classification: the mean over samples of -log P(labels) / their number.

    Args:
        x: Logits or log-probabilities, as (batch, frames, classes).
        t: A sequence of labels for each sample.
        input_lengths: How many frames of each sample count. By default all.
        target_lengths: The same for its labels.
        blank: The class that stands for no label.

    Raises:
        InputError: If a label is the blank or no class, or a sample has too few frames for its labels.

    Example:
        >>> autograd.ctc_loss(Tensor((1, 2, 2)), [[1]])  # three of four paths spell it: -log 0.75
        [0.288]
    """
    if x.ndim() != 3 or not x.size() or not is_float(x.data.dtype):
        raise InputError(f"expected float logits [batch, frames, classes], not {x.data.dtype}{list(x.shape)}")
    samples, frames, classes = x.shape
    rows = [array_from(row) for row in (t if isinstance(t, list | tuple) else np.atleast_1d(array_from(t)))]
    if len(rows) != samples or any(row.ndim != 1 for row in rows):
        raise InputError(f"expected a sequence of labels for each of the {samples} samples")
    if not isinstance(blank, int | np.integer) or not -classes <= blank < classes:
        raise InputError(f"blank is {blank!r}; expected one of the {classes} classes")
    blank = int(blank) % classes
    counts = _lengths("input_lengths", input_lengths, [frames] * samples, least=1)
    lengths = _lengths("target_lengths", target_lengths, [len(row) for row in rows], least=0)
    padded = np.zeros((samples, lengths.max()), np.int64)
    for sample, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        padded[sample, :length] = labels = whole(row[:length]).data
        if (wrong := labels[(labels < 0) | (labels >= classes) | (labels == blank)]).size:
            raise InputError(
                f"label {wrong[0]} of sample {sample} is the blank, or not one of the {classes} classes"
            )
        if (needed := length + (labels[1:] == labels[:-1]).sum()) > counts[sample]:
            raise InputError(
                f"the labels of sample {sample} need {needed} frames, and it has {counts[sample]}"
            )
    losses = call("CTCLoss", x, padded, counts, lengths, domain=DOMAIN, blank=blank)
    return reduce_mean(losses / np.maximum(lengths, 1)).reshape([1])
