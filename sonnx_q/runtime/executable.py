"""A model on arrays: its plans, and the weights that they share."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.pipeline import optimized
from sonnx_q.compiler.registry import Lowering
from sonnx_q.errors import InputError
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.graph.signature import ValueInfo, value_info
from sonnx_q.graph.source import Source
from sonnx_q.kernels.machine import in_default_float_mode
from sonnx_q.runtime.feeds import Port
from sonnx_q.runtime.profile import Profile
from sonnx_q.runtime.program import Program
from sonnx_q.runtime.weights import SharedWeights

_MOST_PROGRAMS = 8


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Compiling makes many small objects that all stay alive. Searching them takes a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def check_options(threads: int | None, precision: str) -> None:
    if precision not in ("exact", "fast"):
        raise InputError(f"precision is {precision!r}; expected 'exact' or 'fast'")
    if threads is not None and not (isinstance(threads, int | np.integer) and threads > 0):
        raise InputError(f"threads is {threads!r}; expected a positive integer or None")


class Executable:
    """One plan serves all declared outputs. Inner values and overridden initializers get their own."""

    @without_garbage_collection()
    @in_default_float_mode
    def __init__(self, source: Source, threads: int | None, precision: str) -> None:
        check_options(threads, precision)
        self._source, self._fast = source, precision == "fast"
        model = source.model(inner_types=False)
        self.ports = {str(value.name): Port(value) for value in model.graph.inputs}
        self.input_names = tuple(name for name, port in self.ports.items() if not port.has_default)
        self._required = [self.ports[name] for name in self.input_names]
        self.output_names = tuple(str(value.name) for value in model.graph.outputs)
        self._positions = {name: position for position, name in enumerate(self.output_names)}
        self.weights = SharedWeights(threads)
        self._graph = optimized(model)
        self._main = Program(Lowering(self._graph, self._fast), self.weights)
        self._others: dict[tuple[tuple[str, ...], tuple[str, ...]], Program] = {}

    @cached_property
    def inputs(self) -> tuple[ValueInfo, ...]:
        return tuple(value_info(x) for x in self._source.outline.graph.input if x.name in self.input_names)

    @cached_property
    def inputs_with_defaults(self) -> tuple[ValueInfo, ...]:
        return tuple(
            value_info(x) for x in self._source.outline.graph.input if x.name not in self.input_names
        )

    @cached_property
    def outputs(self) -> tuple[ValueInfo, ...]:
        return tuple(
            value_info(declared, ir.serde.serialize_type(y.type) if y.type else None, sizes_of(y))
            for declared, y in zip(self._source.outline.graph.output, self._graph.outputs, strict=True)
        )

    def run(self, feed: Mapping[str, Any], wanted: tuple[str, ...]) -> list[Any]:
        """`feed` has every required input, and no unknown one."""
        fed, inputs = self._accepted(feed)
        if wanted == self.output_names:
            return self._program(fed, wanted).run(inputs)
        if all(name in self._positions for name in wanted):
            return self._program(fed, self.output_names).run(
                inputs, [self._positions[name] for name in wanted]
            )
        return self._program(fed, wanted).run(inputs)

    def run_if_plain(self, feed: Any) -> list[Any] | None:
        """All outputs, for a dict of just the required arrays in their declared types, and else None.

        Sorting the other feeds out takes longer than a small model runs.
        """
        if type(feed) is not dict or len(feed) != len(self._required):
            return None
        inputs = []
        for port in self._required:
            x = feed.get(port.name)
            if type(x) is not np.ndarray or x.dtype.hasobject or x.dtype is not port.dtype:
                return None
            inputs.append(x if x.shape == port.last_shape else port.accept(x))
        return self._main.run(inputs)

    def profile(self, feed: Mapping[str, Any]) -> Profile:
        fed, inputs = self._accepted(feed)
        return self._program(fed, self.output_names).profile(inputs)

    def _accepted(self, feed: Mapping[str, Any]) -> tuple[tuple[str, ...], list[Any]]:
        overrides = len(feed) > len(self.input_names)
        fed = tuple(name for name in self.ports if name in feed) if overrides else self.input_names
        return fed, [self.ports[name].accept(feed[name]) for name in fed]

    def _program(self, fed: tuple[str, ...], wanted: tuple[str, ...]) -> Program:
        if fed is self.input_names and wanted == self.output_names:
            return self._main
        # No lock, which a fork could leave held: two threads may at worst both compile.
        if (program := self._others.get((fed, wanted))) is None:
            program = self._compiled(fed, wanted)
            self._others = dict([*self._others.items(), ((fed, wanted), program)][-_MOST_PROGRAMS:])
        return program

    @in_default_float_mode
    def _compiled(self, fed: tuple[str, ...], wanted: tuple[str, ...]) -> Program:
        try:
            graph = optimized(self._source.model(inner_types=False), fed, wanted)
        except KeyError as name:
            raise InputError(f"{os.path.basename(self._source.label)} has no value named {name}") from None
        return Program(Lowering(graph, self._fast), self.weights)
