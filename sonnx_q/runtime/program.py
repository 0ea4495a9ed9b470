"""A compiled graph."""

import copy
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.fingerprint import fingerprint
from sonnx_q.compiler.pipeline import select
from sonnx_q.compiler.registry import Lowering
from sonnx_q.compiler.rules.types import MOST_AXES, MOVABLE
from sonnx_q.compiler.step import Derived, Operand, Step
from sonnx_q.errors import InputError, InvalidModelError, SonnxError
from sonnx_q.graph.nodes import describe, dtype_of, error_context
from sonnx_q.graph.shapes import rank_of, sizes_of
from sonnx_q.kernels.kernel import Kernel, Weights
from sonnx_q.kernels.machine import KvCache, PackedWeights, Plan, TooLarge, Unsupported
from sonnx_q.passes.fuse.fusion import SOURCES
from sonnx_q.runtime.profile import Profile, StepProfile
from sonnx_q.runtime.weights import SharedWeights

_SMALLEST_SHARED = 4096  # elements; a smaller constant is quicker to copy than to look up


@dataclass
class _Built:
    step: Step
    kind: str | None
    bodies: list["Program"]


class Program:
    """The plan of an optimized graph or of one of its bodies. It never changes, and holds no state."""

    def __init__(
        self,
        lowering: Lowering,
        weights: SharedWeights,
        captured: Sequence[ir.Value] = (),
        holders: Sequence[ir.Node] = (),
    ) -> None:
        """`holders` are the nodes around a body, the outermost first."""
        graph = lowering.graph
        self._lowering, self._weights, self._holders = lowering, weights, holders
        inputs = [*graph.inputs, *captured]
        self.plan = Plan(weights.engine, len(inputs))
        self._numbers = {value: number for number, value in enumerate(inputs)}
        self._built: list[_Built] = []
        for step in select(lowering):
            self._add(step)
        self.plan.seal([self._number(value) for value in graph.outputs])
        self._may_be_opaque = not all(map(_is_native, graph.outputs))

    def packed(self, key: Hashable, make: Callable[[], Weights]) -> PackedWeights:
        return self._weights.packed(key, make)

    def body(self, graph: ir.Graph, captured: Sequence[ir.Value]) -> Plan:
        built = self._built[-1]
        holders = [*self._holders, *self._nodes(built.step)]
        try:
            built.bodies.append(Program(self._lowering.inside(graph), self._weights, captured, holders))
        except SonnxError as error:  # a fault in a body counts only if a run reaches it
            raise Unsupported(f"a body cannot be compiled: {error}") from error
        return built.bodies[-1].plan

    def _number(self, operand: Operand) -> int:
        if operand is None:
            return -1
        if isinstance(operand, Derived):
            return self.plan.add_constant(self._weights.table(*operand))
        if not isinstance(operand, ir.Value):
            return self.plan.add_constant(np.array(operand, order="C"))
        if operand not in self._numbers:
            self._numbers[operand] = self.plan.add_constant(self._constant(operand))
        return self._numbers[operand]

    def _constant(self, value: ir.Value) -> Any:
        lowering = self._lowering
        if not lowering.is_constant(value):
            raise InvalidModelError(f"value {value.name!r} is not defined")
        if _is_native(value) and _is_large(value):
            return self._weights.table(fingerprint(lowering, value), lambda: lowering.array(value))
        data = lowering.array(value)
        return np.array(data, order="C") if isinstance(data, np.ndarray) else copy.deepcopy(data)

    def _add(self, step: Step) -> None:
        inputs, count = [self._number(x) for x in step.inputs], len(step.outputs)
        fallback = _fallback(self._lowering, step, self._holders)
        self._built.append(built := _Built(step, None, []))
        try:
            kernel = (
                step.kernel if step.kernel is None or isinstance(step.kernel, Kernel) else step.kernel(self)
            )
            kind, settings = (None, {}) if kernel is None else (kernel.kind, kernel.settings)
            first, built.kind = self.plan.add_step(kind, settings, inputs, count, fallback), kind
        except Unsupported as reason:
            first, step.note = self.plan.add_step(None, {}, inputs, count, fallback), str(reason)
        except MemoryError as error:
            raise InputError(f"{self._names(step)[-1]}: its weights are too large to allocate") from error
        self._numbers.update({value: first + i for i, value in enumerate(step.outputs)})
        step.kernel = None  # it may hold the unpacked weights

    def _nodes(self, step: Step) -> Sequence[ir.Node]:
        given = {x for x in step.inputs if isinstance(x, ir.Value)}
        return step.fallback[:1] if step.fallback else self._lowering.between(given, step.outputs)

    def _names(self, step: Step) -> tuple[str, ...]:
        sources = (source for node in self._nodes(step) for source in node.meta.get(SOURCES, [node]))
        return tuple(dict.fromkeys(map(describe, sources)))

    def _family(self) -> Iterator["Program"]:
        yield self
        for built in self._built:
            for body in built.bodies:
                yield from body._family()

    def _too_large(self, error: TooLarge | Unsupported) -> InputError:
        """Steps fall back where they are `Unsupported`, so that too comes from the copy of an output."""
        where = "output " + " or ".join(repr(y.name) for y in self._lowering.graph.outputs[:10])
        if isinstance(error, TooLarge):
            plan, position = error.args
            program = next(each for each in self._family() if each.plan.id == plan)
            if position < len(program._built):
                where = program._names(program._built[position].step)[-1]
        return InputError(f"{where}: the result is too large to allocate")

    def run(self, inputs: Sequence[Any], wanted: Sequence[int] | None = None) -> list[Any]:
        """From checked inputs, the outputs, or those at the positions `wanted`. They belong to the caller."""
        try:
            outputs = self.plan.run(inputs, wanted)
        except (TooLarge, Unsupported) as error:
            raise self._too_large(error) from None
        # The plan hands other objects through as they are, and one may be an input or a constant.
        return [y if _is_own(y) else copy.deepcopy(y) for y in outputs] if self._may_be_opaque else outputs

    def profile(self, inputs: Sequence[Any]) -> Profile:
        try:
            return Profile(self._profiled(self.plan.profile(inputs)))
        except (TooLarge, Unsupported) as error:
            raise self._too_large(error) from None

    def _profiled(self, records: Mapping[int, Sequence[tuple[int, float, str]]]) -> Iterator[StepProfile]:
        """Each step that ran, and then the steps of its bodies, whose time it does not count."""
        for built, (calls, seconds, reason) in zip(self._built, records.get(self.plan.id, ()), strict=False):
            step, inner = built.step, [each for body in built.bodies for each in body._profiled(records)]
            kernel = f"{built.kind} {step.detail}".strip() if built.kind and not reason else "python"
            if calls:
                own_seconds = seconds - sum(each.seconds for each in inner)
                yield StepProfile(self._names(step), kernel, own_seconds, reason or step.note)
                yield from inner


def _is_native(value: ir.Value) -> bool:
    rank = rank_of(value)
    return dtype_of(value) in MOVABLE and rank is not None and rank <= MOST_AXES


def _is_own(y: Any) -> bool:
    return isinstance(y, KvCache) or (
        isinstance(y, np.ndarray) and y.dtype in MOVABLE and y.ndim <= MOST_AXES
    )


def _is_large(value: ir.Value) -> bool:
    return (
        math.prod(n if isinstance(n, int) else _SMALLEST_SHARED for n in sizes_of(value) or ())
        >= _SMALLEST_SHARED
    )


def _fallback(lowering: Lowering, step: Step, holders: Sequence[ir.Node]) -> Callable[[list[Any]], list[Any]]:
    def compute(arrays: list[Any]) -> list[Any]:
        if step.fallback is None:
            given = {
                x: array for x, array in zip(step.inputs, arrays, strict=True) if isinstance(x, ir.Value)
            }
            return lowering.computed(step.outputs, given)
        node, function = step.fallback
        with error_context(node):
            result = function(*arrays)
            return list(result) if isinstance(result, tuple) else [result]

    def inside_holders(arrays: list[Any]) -> list[Any]:
        with ExitStack() as contexts:
            for holder in holders:
                contexts.enter_context(error_context(holder))
            return compute(arrays)

    return inside_holders if holders else compute
