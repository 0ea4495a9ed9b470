"""A compiled graph."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.bodies import Run
from sonnx_q.compiler.rewrites import rewrite
from sonnx_q.compiler.rules.types import MOST_AXES, MOVABLE
from sonnx_q.compiler.select import select
from sonnx_q.compiler.step import Operand, Step
from sonnx_q.compiler.view import View
from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.graph.nodes import describe, dtype_of, error_context
from sonnx_q.graph.shapes import rank_of
from sonnx_q.kernels.machine import Declined, TooLarge, new_plan
from sonnx_q.runtime.profile import Profile, StepProfile


class Program:
    """Takes over a normalized graph, and maps checked inputs to outputs that belong to the caller."""

    def __init__(
        self,
        graph: ir.Graph,
        threads: int | None,
        precision: str,
        captured: Sequence[ir.Value] = (),
    ) -> None:
        inputs = [*graph.inputs, *captured]
        self._plan = new_plan(len(inputs), threads)
        self._view = rewrite(graph)
        self._numbers = {value: number for number, value in enumerate(inputs)}
        self._steps: list[Step] = []

        def compile_body(body: ir.Graph, outside: list[ir.Value]) -> Run:
            program = Program(body, threads, precision, outside)
            return partial(program._call, program._plan.run)

        for step in select(self._view, list(graph.outputs), precision == "fast", compile_body):
            self._add(step)
        self._plan.seal([self._number(value) for value in graph.outputs])
        self._outputs_label = "output " + " or ".join(repr(y.name) for y in graph.outputs[:10])
        # The plan hands these through as the objects they are, which may be an input or a constant.
        self._maybe_shared = [i for i, y in enumerate(graph.outputs) if not _is_native(y)]

    def _number(self, operand: Operand) -> int:
        if not isinstance(operand, ir.Value):
            return -1 if operand is None else self._plan.add_constant(np.array(operand, order="C"))
        if operand not in self._numbers:
            if not self._view.is_constant(operand):
                raise InvalidModelError(f"value {operand.name!r} is not defined")
            self._numbers[operand] = self._plan.add_constant(_owned(self._view.array(operand)))
        return self._numbers[operand]

    def _add(self, step: Step) -> None:
        inputs, count = [self._number(x) for x in step.inputs], len(step.outputs)
        fallback = _fallback(self._view, step.inputs, step.outputs, step.fallback)
        try:
            first = self._plan.add_step(step.kind, step.settings | step.weights(), inputs, count, fallback)
        except Declined as reason:
            step = replace(step, kind=None, note=str(reason))
            first = self._plan.add_step(None, {}, inputs, count, fallback)
        except MemoryError as error:
            raise InputError(f"{self._nodes(step)[-1]}: its weights are too large to allocate") from error
        self._numbers.update({value: first + i for i, value in enumerate(step.outputs)})
        self._steps.append(replace(step, settings={}, weights=dict))

    def _nodes(self, step: Step) -> tuple[str, ...]:
        given = {x for x in step.inputs if isinstance(x, ir.Value)}
        nodes = step.fallback[:1] if step.fallback else self._view.between(given, step.outputs)
        return tuple(dict.fromkeys(map(describe, nodes)))

    def _call(self, method: Run, inputs: Sequence[Any]) -> list[Any]:
        try:
            return method(inputs)
        except (TooLarge, Declined) as error:  # steps that decline are replayed, so this is an output's copy
            step = error.args[0] if isinstance(error, TooLarge) else len(self._steps)
            where = self._nodes(self._steps[step])[-1] if step < len(self._steps) else self._outputs_label
            raise InputError(f"{where}: the result is too large to allocate") from None

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        outputs = self._call(self._plan.run, inputs)
        for i in self._maybe_shared:
            outputs[i] = copy.deepcopy(outputs[i])
        return outputs

    def profile(self, inputs: Sequence[Any]) -> Profile:
        entries = []
        for step, (seconds, declined) in zip(
            self._steps, self._call(self._plan.profile, inputs), strict=True
        ):
            kernel = f"{step.kind} {step.detail}".strip() if step.kind and not declined else "python"
            entries.append(StepProfile(self._nodes(step), kernel, seconds, declined or step.note))
        return Profile(entries)


def _is_native(value: ir.Value) -> bool:
    rank = rank_of(value)
    return dtype_of(value) in MOVABLE and rank is not None and rank <= MOST_AXES


def _owned(data: Any) -> Any:
    """A copy that outlives the model's file."""
    return np.array(data, order="C") if isinstance(data, np.ndarray) else copy.deepcopy(data)


def _fallback(
    view: View,
    inputs: Sequence[Operand],
    outputs: Sequence[ir.Value],
    own: tuple[ir.Node, Callable[..., Any]] | None,
) -> Callable[[list[Any]], list[Any]]:
    def replay(arrays: list[Any]) -> list[Any]:
        if own:
            with error_context(own[0]):
                result = own[1](*arrays)
                return list(result) if isinstance(result, tuple) else [result]
        given = {x: array for x, array in zip(inputs, arrays, strict=True) if isinstance(x, ir.Value)}
        return view.computed(outputs, given)

    return replay
