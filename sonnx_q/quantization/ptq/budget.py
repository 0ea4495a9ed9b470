"""`max_error`: widen the most harmful layers, a step at a time, until the outputs are near enough."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.quantization.ptq.ladders import Ladder, ladders_of, plan_of
from sonnx_q.quantization.ptq.outputs import outputs_of
from sonnx_q.quantization.ptq.pipeline import Pipeline, Result
from sonnx_q.quantization.ptq.recipe import Plan, Recipe
from sonnx_q.report.distance import Distance

_GUESSES = 3  # after so many trials, the search doubles and bisects


def within_error(pipeline: Pipeline, start: Plan, max_error: float) -> Result:
    def trial(plan: Plan) -> tuple[Result, float]:
        result = pipeline.finished(plan)
        return result, error_of(pipeline, result)

    best, error = trial(start)
    if not error <= max_error:
        ladders = ladders_of(pipeline, {name: _steps(recipe) for name, recipe in start.items()}, by_kl=False)
        moves, predicted = _moves(ladders)
        too_few, enough, count, latest, trials = 0, len(moves) + 1, 0, error, 0
        while enough - too_few > 1:
            # The estimates are good for their ratios: the latest measurement sets their scale.
            guess = int(np.count_nonzero(predicted * latest**2 > predicted[count] * max_error**2))
            if trials >= _GUESSES or not np.isfinite(latest) or not predicted[count]:
                guess = (too_few + enough) // 2 if enough <= len(moves) else 2 * too_few
            count, trials = min(max(guess, too_few + 1), enough - 1), trials + 1
            steps = np.bincount(moves[:count], minlength=len(ladders)).tolist()
            result, latest = trial(plan_of(ladders, steps))
            if latest <= max_error:
                best, error, enough = result, latest, count
            else:
                too_few = count
        if enough > len(moves):
            raise InputError(f"max_error {max_error} is out of reach: two runs of the model differ by more")
        names = dict.fromkeys(name for number in moves[:enough] for name in ladders[number].names)
        best.notes.kept_wide = [name for name in names if name not in best.plan]
    best.notes.error = error
    return best


def _steps(recipe: Recipe) -> list[Recipe | None]:
    """The input goes to float first, then the weight to 8 bits, then the weight to float."""
    return [
        *dict.fromkeys(
            [recipe, replace(recipe, activations=False), replace(recipe.in_8_bits(), activations=False)]
        ),
        None,
    ]


def _moves(ladders: Sequence[Ladder]) -> tuple[list[int], np.ndarray]:
    """Which ladder to climb, move by move, and the squared error expected before each and at the end.

    The best move gains most for each byte. A float input costs time, and is priced at a byte for each weight.
    """

    def priority(number: int, step: int) -> tuple[float, int, int]:
        x = ladders[number]
        later = range(step + 1, len(x.steps))
        prices = np.cumsum([max(x.sizes[i] - x.sizes[i - 1], 0) or x.elements for i in later])
        return (
            -max((x.errors[step] - x.errors[i]) / price for i, price in zip(later, prices, strict=True)),
            number,
            step,
        )

    waiting = sorted(priority(number, 0) for number in range(len(ladders)))
    moves, errors = [], [x.errors[0] for x in ladders]
    predicted = [sum(errors)]
    while waiting:
        _, number, step = heapq.heappop(waiting)
        errors[number] = ladders[number].errors[step + 1]
        moves.append(number)
        predicted.append(sum(errors))
        if step + 2 < len(ladders[number].steps):
            heapq.heappush(waiting, priority(number, step + 1))
    return moves, np.array(predicted)


def error_of(pipeline: Pipeline, result: Result) -> float:
    """The relative L2 error of the worst output."""
    data = pipeline.data
    assert data is not None
    distances = [Distance()] * len(result.model.graph.outputs)
    runs = (outputs_of(model, data, range(len(data))) for model in (pipeline.original, result.model))
    for expected, found in zip(*runs, strict=True):
        distances = [x + Distance.between(a, b) for x, a, b in zip(distances, expected, found, strict=True)]
    return max(distance.relative for distance in distances)
