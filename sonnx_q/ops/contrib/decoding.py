"""What ONNX Runtime does around a decoder: forbid repeats, and align Whisper's tokens with its frames."""

import numpy as np

from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.formats.dtypes import Array, DType
from sonnx_q.ops.arguments import axis_of
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.registry import operator


@operator("NGramRepeatBlock", domain=DOMAIN)
def ngram_repeat_block(ids: Array, scores: Array, *, ngram_size: int) -> Array:
    """A token that would end an n-gram which the sequence already holds scores minus infinity."""
    if ngram_size < 1:
        raise InvalidModelError(f"ngram_size is {ngram_size}; expected a size above 0")
    if ids.ndim != 2 or scores.ndim != 2 or len(ids) != len(scores):
        raise InputError(
            f"the ids and scores have shapes {ids.shape} and {scores.shape}; expected a row each"
        )
    if ids.shape[1] < ngram_size:
        return scores
    grams = np.lib.stride_tricks.sliding_window_view(ids, ngram_size, 1)
    rows, places = np.nonzero((grams[..., :-1] == grams[:, -1:, 1:]).all(-1))
    tokens, y = grams[rows, places, -1], scores.copy()
    if (wrong := (tokens < 0) | (tokens >= y.shape[1])).any():
        raise InputError(f"token {tokens[wrong][0]} is out of range for {y.shape[1]} scores")
    y[rows, tokens] = -np.inf
    return y


@ngram_repeat_block.types
def _(ids: DType | None, scores: DType | None, *, ngram_size: int) -> list[DType | None]:
    return [scores]


@operator("UnfoldTensor", domain=DOMAIN)
def unfold(x: Array, *, size: int, dim: int = -1, step: int = 1) -> Array:
    """The windows along `dim`, each laid out on a new last axis."""
    axis = axis_of(dim, x.ndim)
    if step < 1 or not 0 < size <= x.shape[axis]:
        raise InputError(f"windows of size {size} and step {step} do not fit an axis of {x.shape[axis]}")
    windows = np.lib.stride_tricks.sliding_window_view(x, size, axis)
    return np.take(windows, np.arange(0, windows.shape[axis], step), axis)


@unfold.types
def _(x: DType | None, **attributes: int) -> list[DType | None]:
    return [x]


@operator("DynamicTimeWarping", domain=DOMAIN)
def dynamic_time_warping(costs: Array) -> Array:
    """The rows and the columns of the cheapest path from the first cell to the last."""
    if costs.shape[:-2] not in ((), (1,)) or costs.ndim < 2 or not costs.size:
        raise InputError(f"the costs have shape {costs.shape}; expected one matrix that is not empty")
    rows, columns = costs.shape[-2], costs.shape[-1]
    costs = costs.reshape(rows, columns)
    totals, moves = np.full((rows + 1, columns + 1), np.inf, costs.dtype), np.zeros(costs.shape, np.int8)
    totals[0, 0] = 0
    for diagonal in range(rows + columns - 1):  # whose cells do not depend on each other
        i = np.arange(max(diagonal - columns + 1, 0), min(diagonal + 1, rows))
        j = diagonal - i
        both, down, right = options = np.stack([totals[i, j], totals[i, j + 1], totals[i + 1, j]])
        # As in Whisper, any tie goes to the move along the row.
        moves[i, j] = np.select([(both < down) & (both < right), (down < both) & (down < right)], [0, 1], 2)
        totals[i + 1, j + 1] = costs[i, j] + np.choose(moves[i, j], options)
    moves[:, 0], moves[0] = 1, 2
    path = [(rows - 1, columns - 1)]
    while (cell := path[-1]) != (0, 0):
        path.append((cell[0] - int(moves[cell] != 2), cell[1] - int(moves[cell] != 1)))
    return np.array(path[::-1], np.int32).T


@dynamic_time_warping.types
def _(costs: DType | None) -> list[DType | None]:
    return [np.dtype(np.int32)]
