"""The last check of a recipe: its outputs beside those of plain rounding."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import Array
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.outputs import judged_among, outputs_of
from sonnx_q.report.distance import Distance

_FEWEST_FEEDS, _ENOUGH_VALUES = 2, 1024
_MOST_VALUES = 1 << 17  # of one output


def is_worse(model: ir.Model, plain: ir.Model, original: ir.Model, data: Calibration) -> bool:
    """Whether `model` is further from `original` than `plain` is, by more than chance would explain."""
    last_of_chunks = [end - 1 for end in itertools.accumulate(data.sizes)][::-1]  # their rows were held out
    numbers = list(dict.fromkeys([*last_of_chunks, *range(len(data))]))
    expected, count = [], 0
    for outputs in _samples(original, data, numbers):
        expected.append(outputs)
        count += sum(y.size for _, y in outputs.values())
        if len(expected) >= _FEWEST_FEEDS and not 0 < count < _ENOUGH_VALUES:
            break
    # One model after the other, since each may take much memory.
    found = [list(_samples(each, data, numbers[: len(expected)])) for each in (model, plain)]
    totals: dict[int, list[Distance]] = {}
    values = 0
    for outputs, *both in zip(expected, *found, strict=True):
        for position, (shape, y) in outputs.items():
            if all(position in each and each[position][0] == shape for each in both):
                distances = [Distance.between(y, each[position][1]) for each in both]
                totals[position] = [*map(operator.add, totals.get(position, [Distance()] * 2), distances)]
                values += y.size
    own, of_plain = (sum(pair[i].relative ** 2 for pair in totals.values()) for i in (0, 1))
    # A ratio of two sums of n squares has a deviation of 2 / sqrt(n).
    return values > 0 and own > (1.05 + 6 / math.sqrt(values)) * of_plain


def _samples(
    model: ir.Model, data: Calibration, numbers: Sequence[int]
) -> Iterator[dict[int, tuple[tuple[int, ...], Array]]]:
    """For each feed and judged output: the shape, and some of the values."""

    def sample(y: Array) -> Array:
        if y.size <= _MOST_VALUES:
            return y
        return y[np.unravel_index(np.random.default_rng(0).integers(y.size, size=_MOST_VALUES), y.shape)]

    def sampled(outputs: list[Array]) -> dict[int, tuple[tuple[int, ...], Array]]:
        return {i: (outputs[i].shape, sample(outputs[i])) for i in judged_among(model.graph, outputs)}

    return map(sampled, outputs_of(model, data, numbers))
