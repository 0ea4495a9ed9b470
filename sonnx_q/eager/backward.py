"""Gradients, by walking the tape from its end."""

import heapq
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.eager.interpreter import TapeInterpreter
from sonnx_q.eager.record import leads_to_a_parameter, tuple_length
from sonnx_q.eager.tape import Origin, Output, TapeNode, differentiating
from sonnx_q.eager.tensor import Tensor, array_from, constant
from sonnx_q.eager.unroll import UNROLLED
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.nodes import constant_of, describe, nodes_of, operands
from sonnx_q.kernels.formulas import plus
from sonnx_q.ops.interpreter import Subgraph
from sonnx_q.ops.registry import as_float32, find


def backward(y: Tensor, dy: Any = None) -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter that `y` depends on, with its gradient.

    Every gradient is known before the first is handed out, so a failure leaves no model half updated.

    Args:
        y: The result of a pass that ran while `autograd.training` was set. The pass's values are freed.
        dy: The gradient of `y`. It may be left out if `y` has one element.

    Raises:
        InputError: If the pass's values were not kept, or an earlier call has freed them.
        UnsupportedError: If an operator on the way has no gradient.

    Example:
        >>> autograd.training = True
        >>> for parameter, gradient in autograd.backward(autograd.reduce_sum(w * w)):
        ...     print(parameter, gradient)
        [1. 2.] [2. 4.]
    """
    if not isinstance(y, Tensor):
        raise InputError(f"backward expects a Tensor, not {type(y).__name__}")
    if y.creator is None and not y.stores_grad:
        raise InputError("this tensor has no record: it is a leaf, or was computed under no_record()")
    if dy is None and y.size() != 1:
        raise InputError(f"backward needs a tensor of one element, or `dy`; got shape {y.shape}")
    seed = array_from(1 if dy is None else dy).astype(as_float32(y.data).dtype)
    if seed.size != 1 and seed.shape != y.shape:
        raise InputError(f"dy has shape {seed.shape}; expected {y.shape}")
    found = _propagate([(y, np.full(y.shape, seed.item(), seed.dtype) if seed.size == 1 else seed)])
    return iter(_handed_out(found))


def _handed_out(found: dict[Tensor, Array]) -> list[tuple[Tensor, Tensor]]:
    """Add gives both operands one array, but SINGA's `all_reduce(gradient.data)` works in place."""
    pairs, owners = [], set()
    for x, gradient in found.items():
        owner = id(gradient if gradient.base is None else gradient.base)
        is_shared = owner in owners or not gradient.flags.writeable
        pairs.append((x, constant(gradient.astype(x.data.dtype, copy=is_shared))))
        owners.add(owner)
    return pairs


def gradients(y: Tensor, dy: Any = None) -> dict[int, Tensor]:
    """What `backward` finds for `y` and `dy`, with each gradient under its parameter's `id`.

    Example:
        >>> autograd.training = True
        >>> autograd.gradients(autograd.reduce_sum(3 * w))[id(w)]
        [3. 3.]
    """
    return {id(parameter): gradient for parameter, gradient in backward(y, dy)}


def _propagate(seeds: Iterable[tuple[Tensor, Array]]) -> dict[Tensor, Array]:
    found: dict[Any, Array] = {}
    waiting: dict[TapeNode, dict[int, Array]] = {}
    latest_first: list[tuple[int, TapeNode]] = []

    def send(origin: Origin, gradient: Array) -> None:
        if isinstance(origin, Output):
            if origin.node not in waiting:
                heapq.heappush(latest_first, (-origin.node.serial, origin.node))
            _accumulate(waiting.setdefault(origin.node, {}), origin.position, gradient)
        else:
            _accumulate(found, origin, gradient)

    for y, seed in seeds:
        if leads_to_a_parameter(y):
            send(y.origin(), seed)
    with np.errstate(all="ignore"):
        while latest_first:
            tape_node = heapq.heappop(latest_first)[1]
            for origin, gradient in _step_back(tape_node, waiting.pop(tape_node)):
                send(origin, gradient)
    return found


def _accumulate(totals: dict[Any, Any], key: Any, gradient: Any) -> None:
    if isinstance(gradient, dict):
        for position, item in gradient.items():
            _accumulate(totals.setdefault(key, {}), position, item)
    else:
        totals[key] = np.asarray(plus(totals[key], gradient)) if key in totals else gradient


def _step_back(tape_node: TapeNode, received: dict[int, Array]) -> Iterator[tuple[Origin, Any]]:
    op = tape_node.op
    if op.gradient_rule is None and op.name not in UNROLLED:
        where = f" (it makes {tape_node.labels[0].name!r})" if 0 in tape_node.labels else ""
        raise UnsupportedError(f"{op.name} has no gradient{where}; freeze the parameters before it")
    if tape_node.saved is None:
        raise InputError(
            f"the values of {tape_node.name} were not kept: set autograd.training = True "
            "before the forward pass, and call backward once for each pass"
        )
    saved, tape_node.saved = tape_node.saved, None
    if tape_node.batch is not None:
        tape_node.batch.confirm()
    if op.gradient_rule is None:
        yield from _through_subgraphs(tape_node, saved[0], received)
        return
    inputs, outputs = ([as_float32(x) for x in values] for values in saved)
    dys = tuple(received.get(index) for index in range(len(outputs)))
    dy, y = (dys[0], outputs[0]) if tuple_length(op) is None else (dys, tuple(outputs))
    given = op.gradient_rule(dy, y, *inputs, **{**op.form.defaults, **tape_node.attributes})
    for origin, wanted, gradient in zip(tape_node.sources, tape_node.wanted, given, strict=False):
        if origin is not None and wanted and gradient is not None:
            value = gradient() if callable(gradient) else gradient
            if not isinstance(value, dict):
                yield origin, as_float32(np.asarray(value))
            elif value:
                yield origin, value


def _through_subgraphs(
    tape_node: TapeNode, inputs: list[Any], received: dict[int, Array]
) -> Iterator[tuple[Origin, Any]]:
    bodies = {key: x for key, x in tape_node.attributes.items() if isinstance(x, Subgraph)}
    if drawing := [node for body in bodies.values() for node in nodes_of(body.graph) if _draws_anew(node)]:
        raise UnsupportedError(
            f"no gradient passes a subgraph with {describe(drawing[0])}: it would draw other numbers "
            "than the forward pass did; give it a seed"
        )
    outer = {value: x for body in bodies.values() for value, x in body.captured.items()}
    leaves = [constant(x) for x in (*inputs, *(outer[value] for value in tape_node.captured))]
    for leaf, wanted in zip(leaves, tape_node.wanted, strict=True):
        leaf.requires_grad = leaf.stores_grad = leaf.is_codes = wanted and leaf.data is not None
    captured = dict(zip(tape_node.captured, leaves[len(inputs) :], strict=True))
    given = [None if x is None else leaf for x, leaf in zip(inputs, leaves, strict=False)]
    attributes = {
        **tape_node.attributes,
        **{key: Subgraph(body.graph, captured, TapeInterpreter()) for key, body in bodies.items()},
    }
    with differentiating():
        results = UNROLLED[tape_node.op.name](*given, **attributes)
    found = _propagate((y, received[position]) for position, y in enumerate(results) if position in received)
    for origin, leaf in zip([*tape_node.sources, *tape_node.captured.values()], leaves, strict=True):
        if origin is not None and leaf in found:
            yield origin, found[leaf]


def _draws_anew(node: ir.Node) -> bool:
    if node.op_type == "Dropout":
        mode = operands(node, 3)[2]
        if mode is None or ((known := constant_of(mode)) is not None and not known):
            return False
    return find(node.op_type, node.domain).random and "seed" not in node.attributes
