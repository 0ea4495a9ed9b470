"""If, Loop and Scan. A body takes its own inputs, then the captured values: the step's last operands."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sonnx_q.kernels.kernel import Kernel
from sonnx_q.kernels.machine import Plan


def branch(then: Plan, otherwise: Plan) -> Kernel:
    """Of the condition."""
    return Kernel("if", {"then": then, "else": otherwise})


def loop(body: Plan, carried: int) -> Kernel:
    """Of the trip count, the condition, the carried values, and each stack as it is after no iteration."""
    return Kernel("loop", {"body": body, "carried": carried})


class Layout(NamedTuple):
    """For each scanned input or each stack: the axis of the iterations, and whether they run backwards."""

    axes: Sequence[int]
    backwards: Sequence[int]


def scan(body: Plan, carried: int, inputs: Layout, outputs: Layout) -> Kernel:
    """Of the carried values, the scanned ones, and the empty stacks."""
    layouts = {
        f"{side}_{name}": np.array(entries, np.int64)
        for side, layout in (("input", inputs), ("output", outputs))
        for name, entries in layout._asdict().items()
    }
    return Kernel("scan", {"body": body, "carried": carried} | layouts)
