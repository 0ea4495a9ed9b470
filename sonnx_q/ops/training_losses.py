"""Losses that ONNX lacks. They train, and no file holds them."""

from collections.abc import Iterator

import numpy as np

from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.registry import Gradients, operator
from sonnx_q.ops.softmax import log_softmax

DOMAIN = "sonnx_q.losses"
_LOGITS_AT_A_TIME = 2**16


def _row_groups(x: Array) -> Iterator[slice]:
    """So few rows at a time that what is computed from them stays in cache."""
    count = max(1, _LOGITS_AT_A_TIME // x.shape[1])
    return (slice(start, start + count) for start in range(0, len(x), count))


def _softened(logits: Array, temperature: float) -> tuple[Array, Array, Array]:
    """The softmax is weights / totals, and its logarithm shifted - log(totals)."""
    shifted = logits - logits.max(1, keepdims=True)
    if temperature != 1:
        shifted /= temperature
    weights = np.exp(shifted)
    return shifted, weights, weights.sum(1, keepdims=True)


@operator("KLDivergence", domain=DOMAIN, widen=True)
def kl_divergence(student: Array, teacher: Array, shares: Array, *, temperature: float) -> Array:
    """T² Σ_rows share KL(softmax(teacher / T) ‖ softmax(student / T)), of logits [rows, classes]."""
    terms = np.zeros(len(student))
    for rows in _row_groups(student):
        own, _, own_totals = _softened(student[rows], temperature)
        gaps, weights, totals = _softened(teacher[rows], temperature)
        gaps -= own
        gaps += np.log(own_totals / totals)
        gaps[weights == 0] = 0  # a class that the teacher rules out, with a logit of -inf
        gaps *= weights
        terms[rows] = gaps.sum(1) / totals[:, 0]
    return np.array([temperature**2 * (terms * shares)[shares != 0].sum()], student.dtype)


@kl_divergence.gradient
def _(dy: Array, y: Array, student: Array, teacher: Array, shares: Array, *, temperature: float) -> Gradients:
    factors, dx = (dy * temperature * shares).astype(student.dtype)[:, None], np.empty_like(student)
    for rows in _row_groups(student):
        _, own, own_totals = _softened(student[rows], temperature)
        _, weights, totals = _softened(teacher[rows], temperature)
        own *= factors[rows] / own_totals
        weights *= factors[rows] / totals
        np.subtract(own, weights, out=dx[rows])
    dx[shares == 0] = 0
    return [dx, None, None]


def _with_blanks(labels: Array, blank: int) -> Array:
    """The states of an alignment: each label, with a blank before and after it."""
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    return states


def _arrivals(emitted: Array, states: Array) -> Array:
    """For each frame and state, the log-probability of the paths that get there, before the frame emits."""
    skips = np.where(states[2:] != states[:-2], 0, -np.inf)  # a blank, between labels that differ
    arrivals = np.full(emitted.shape, -np.inf)
    arrivals[0, :2] = 0
    for frame in range(1, len(emitted)):
        before, now = arrivals[frame - 1] + emitted[frame - 1], arrivals[frame]
        now[0] = before[0]
        np.logaddexp(before[1:], before[:-1], out=now[1:])
        np.logaddexp(now[2:], before[:-2] + skips, out=now[2:])
    return arrivals


def _lattices(
    x: Array, labels: Array, frames: Array, lengths: Array, blank: int
) -> Iterator[tuple[Array, Array, Array]]:
    """For each sample: its classes' log-probabilities, its states, and theirs in float64."""
    for logits, row, frame_count, length in zip(x, labels, frames, lengths, strict=True):
        logs, states = log_softmax(logits[:frame_count]), _with_blanks(row[:length], blank)
        yield logs, states, logs[:, states].astype(np.float64)


@operator("CTCLoss", domain=DOMAIN, widen=True)
def ctc(x: Array, labels: Array, frames: Array, lengths: Array, *, blank: int) -> Array:
    """-log P(labels) for each sample of the logits [batch, frames, classes], over all its alignments."""
    ends = (
        _arrivals(emitted, states)[-1, -2:] + emitted[-1, -2:]
        for _, states, emitted in _lattices(x, labels, frames, lengths, blank)
    )
    return np.array([-np.logaddexp.reduce(end) for end in ends], x.dtype)


@ctc.gradient
def _(
    dy: Array, y: Array, x: Array, labels: Array, frames: Array, lengths: Array, *, blank: int
) -> Gradients:
    """A class's probability in a frame, less the share of the alignments that emit it there."""
    dx = np.zeros_like(x)
    for sample, (logs, states, emitted) in enumerate(_lattices(x, labels, frames, lengths, blank)):
        departures = _arrivals(emitted[::-1, ::-1], states[::-1])[::-1, ::-1]
        through = _arrivals(emitted, states) + emitted + departures
        slopes = np.exp(logs, out=dx[sample, : len(logs)])
        shares = np.exp(through - np.logaddexp.reduce(through[0])).astype(x.dtype)
        np.subtract.at(slopes.T, states, shares.T)
        slopes *= dy[sample]
    return [dx, None, None, None]
