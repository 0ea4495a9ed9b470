"""If, Loop and Scan, step by step on the tape. Each is one tape node, so `backward` runs it again.

The node has run once already, so its operands are known to be valid.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from sonnx_q.eager.tensor import Tensor, call, constant
from sonnx_q.ops.interpreter import Subgraph


def _stacked(slices: Sequence[Tensor], axis: int = 0, backwards: int = 0) -> Tensor:
    return call(
        "Concat", *(call("Unsqueeze", y, [axis]) for y in slices[:: -1 if backwards else 1]), axis=axis
    )


def _if(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    return (then_branch if condition.data.item() else else_branch)()


def _loop(
    trips: Tensor | None = None, condition: Tensor | None = None, *state: Tensor, body: Subgraph
) -> list[Tensor]:
    going, carried, steps = constant(np.array(True)) if condition is None else condition, list(state), []
    for step in itertools.count() if trips is None else range(int(trips)):
        if condition is not None and not going.data.item():
            break
        going, *results = body(constant(np.array(step, np.int64)), going, *carried)
        carried = results[: len(state)]
        steps.append(results[len(state) :])
    return [*carried, *map(_stacked, zip(*steps, strict=True))]


def _scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    count, zeros = len(inputs) - num_scan_inputs, itertools.repeat(0)
    layouts = zip(inputs[count:], scan_input_axes or zeros, scan_input_directions or zeros, strict=False)
    sources = [
        [call("Gather", x, step, axis=axis) for step in range(x.shape[axis])][:: -1 if backwards else 1]
        for x, axis, backwards in layouts
    ]
    carried, steps = list(inputs[:count]), []
    for slices in zip(*sources, strict=True):
        results = body(*carried, *slices)
        carried = results[:count]
        steps.append(results[count:])
    columns = zip(*steps, strict=True)
    return [*carried, *map(_stacked, columns, scan_output_axes or zeros, scan_output_directions or zeros)]


UNROLLED: dict[str, Callable[..., list[Tensor]]] = {"If": _if, "Loop": _loop, "Scan": _scan}
"""Each gives the node's outputs, less the stacked ones if there was no step."""
