"""`max_size`: give 8 bits to the weights that gain most from them, and 4 to the rest."""

from collections.abc import Sequence

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.quantization.ptq.ladders import Ladder, ladders_of, plan_of
from sonnx_q.quantization.ptq.pipeline import Pipeline, Result
from sonnx_q.quantization.ptq.recipe import Plan

_CELLS = 1 << 16  # the spare bytes are dealt out in so many parts
_NOTES_OF_A_LAYER = 4  # how often the record may come to name it


def within_size(pipeline: Pipeline, start: Plan, max_size: int) -> Result:
    smallest = {name: recipe.in_4_bits(pipeline.layers[name]) for name, recipe in start.items()}
    largest = {name: recipe.in_8_bits() for name, recipe in start.items()}
    # What fitting adds: notes in the record, and a bias where there was none.
    spare = sum(
        _NOTES_OF_A_LAYER * (len(name) + 4)
        + sum(4 * x.layout.channels + 64 for x in layers if x.may_gain_a_bias)
        for name, layers in pipeline.layers.items()
    )
    most = pipeline.size_of(largest)
    if most + spare <= max_size:
        return pipeline.finished(largest)
    least = pipeline.size_of(smallest)
    if min(least, most) > max_size:
        raise _out_of_reach(max_size, min(least, most))
    options = {name: list(dict.fromkeys([smallest[name], largest[name]])) for name in start}
    ladders, room = ladders_of(pipeline, options, by_kl=True), max_size - spare - least
    while True:
        steps = _knapsack(ladders, room)
        plan = plan_of(ladders, steps)
        if not any(steps) or (size := pipeline.size_of(plan) + spare) <= max_size:
            if (size := (result := pipeline.finished(plan)).size) <= max_size:
                return result
            if not any(steps):
                raise _out_of_reach(max_size, size)
        room = sum(x.sizes[step] - x.sizes[0] for x, step in zip(ladders, steps, strict=True)) - (
            size - max_size
        )


def _out_of_reach(max_size: int, least: int) -> InputError:
    return InputError(f"max_size {max_size:,} is out of reach: the smallest file has {least:,} bytes")


def _knapsack(ladders: Sequence[Ladder], room: int) -> list[int]:
    """Which take their second step, for the least error in `room` more bytes.

    Going by the gain for each byte would let a few small layers crowd out a large table.
    """
    cell = max(-(-room // _CELLS), 1)
    best = np.zeros(max(room, 0) // cell + 1)
    costs = [max(-(-(x.sizes[-1] - x.sizes[0]) // cell), 0) for x in ladders]
    takes = np.zeros((len(ladders), len(best)), bool)
    for ladder, cost, taken in zip(ladders, costs, takes, strict=True):
        if cost < len(best) and len(ladder.steps) > 1 and room >= 0:
            with_it = best[: len(best) - cost] + (ladder.errors[0] - ladder.errors[1])
            taken[cost:] = with_it > best[cost:]
            best[cost:] = np.maximum(best[cost:], with_it)
    steps, left = [], len(best) - 1
    for cost, taken in zip(costs[::-1], takes[::-1], strict=True):
        steps.append(int(taken[left]))
        left -= cost * steps[-1]
    return steps[::-1]
