"""Have the steps that make the parts of a Concat of channels write them in their place."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from sonnx_q.compiler.step import Resources, Step
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.kernels.kernel import Kernel
from sonnx_q.kernels.windows import JOIN_CHANNELS
from sonnx_q.ops.registry import attributes
from sonnx_q.passes.analysis import Analysis


def _channels_of_parts(analysis: Analysis, step: Step) -> list[int]:
    """Empty unless the step is a Concat of channels, whose numbers are known."""
    node = analysis.producer(step.outputs[0], "Concat")
    if node is None or step.kernel is None or len(step.inputs) != len(node.inputs):
        return []
    rank = len(sizes_of(step.outputs[0]) or ())
    counts = [(sizes_of(x) or ())[1:2] for x in node.inputs]
    known = [n for count in counts for n in count if isinstance(n, int)]
    return (
        known if rank > 2 and attributes(node)["axis"] in (1, 1 - rank) and len(known) == len(counts) else []
    )


def _place(step: Step, first: int, channels: int, neighbour: ir.Value | None) -> None:
    given, position = step.kernel, step.neighbour
    assert given is not None
    assert position is not None

    def kernel(resources: Resources) -> Kernel:
        return (given if isinstance(given, Kernel) else given(resources)).placed(first, channels)

    inputs = [*step.inputs, *[None] * (position + 1 - len(step.inputs))]
    inputs[position] = neighbour
    step.kernel, step.inputs = kernel, inputs


def place_parts(analysis: Analysis, steps: Sequence[Step]) -> None:
    """In place. A part that something else reads too stays dense, and is copied."""
    writers = {step.outputs[0]: i for i, step in enumerate(steps) if step.neighbour is not None}
    for step in steps if writers else ():
        if not (counts := _channels_of_parts(analysis, step)):
            continue
        parts = sorted(
            (writers[x], first)
            for x, first in zip(step.inputs, itertools.accumulate([0, *counts]), strict=False)
            if isinstance(x, ir.Value) and x in writers and len(x.uses()) + x.is_graph_output() == 1
        )
        neighbour = None
        for index, first in parts:
            _place(steps[index], first, sum(counts), neighbour)
            step.kernel, neighbour = JOIN_CHANNELS, steps[index].outputs[0]
