"""The record of applied operators, from which gradients and exports are made."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import onnx_ir as ir

from sonnx_q.formats.dtypes import DType
from sonnx_q.ops.registry import Operator

recording: ContextVar[bool] = ContextVar("recording", default=True)
keeping: ContextVar[bool] = ContextVar("keeping", default=False)
_serial = itertools.count()


class Mode:
    """Flags for the whole process, as in SINGA. The first is `autograd.training`."""

    training = False
    tracing = False
    """The pass is made only for its structure: no layer learns anything from its values."""


class Output(NamedTuple):
    """One result of a tape node. Holding it keeps no activation alive."""

    node: "TapeNode"
    position: int


class Variable:
    """What the tape knows of a Tensor. Inside a graph, `data` may also be a sequence or an optional."""

    data: Any
    creator: "TapeNode | None" = None
    output_index = 0
    name: str | None = None
    requires_grad = False
    is_codes = False
    """Of an integer leaf: it stands for floats, and so takes a gradient."""

    @property
    def stores_grad(self) -> bool:
        """Whether it is a parameter, for which `backward` gives a gradient."""
        return self.__dict__.get("stores_grad", False)

    @stores_grad.setter
    def stores_grad(self, value: bool) -> None:
        self.__dict__["stores_grad"] = value
        if value:
            PARAMETERS.setdefault(id(self), self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def origin(self) -> "Origin":
        """What a tape node holds on to. A parameter is a leaf, however it was computed."""
        return self if self.creator is None or self.stores_grad else Output(self.creator, self.output_index)


PARAMETERS: weakref.WeakValueDictionary[int, Variable] = weakref.WeakValueDictionary()
"""In the order in which they became parameters, by which ranks tell those apart that belong to no layer."""

Origin: TypeAlias = Output | Variable
"""Where a value comes from: a tape node, or a leaf."""


class Held:
    """A leaf that the tape does not keep alive. Once it is gone, `stand_in` has what it had."""

    def __init__(self, leaf: Variable) -> None:
        self.leaf, self.stand_in = weakref.ref(leaf), Variable()
        self.stand_in.__dict__ = vars(leaf)

    def origin(self) -> Variable:
        return self.stand_in if (leaf := self.leaf()) is None else leaf


class ArrayType(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]


class ImportedRun(NamedTuple):
    """One run of an imported file, and what an export keeps of that file."""

    ports: "list[TapeNode | None]"
    """Through which each input came, if it was a Tensor."""
    output_names: list[str]
    opset: int | None
    metadata: Mapping[str, str]
    written_back: Callable[[], ir.Model | None]
    """The file with its present weights, if it can hold them."""


class Label(NamedTuple):
    """What an imported file calls a value and, for an input or output, the shape that it declares."""

    name: str
    shape: ir.Shape | None = None
    is_input: bool = False
    node_name: str | None = None
    run: ImportedRun | None = None


class InferenceForm(NamedTuple):
    """How a tape node that was applied in its training form is exported: with its first output alone."""

    input_count: int
    attributes: Mapping[str, Any]


@dataclass(eq=False, slots=True, repr=False)
class TapeNode:
    """One applied operator."""

    op: Operator
    attributes: Mapping[str, Any]
    links: "list[Origin | Held | None]"
    captured: "dict[ir.Value, Origin]"
    """What the operator's subgraphs read from outside."""
    types: list[ArrayType | None]
    wanted: list[bool]
    """For each source, then each captured value: whether a gradient for it would reach a parameter."""
    carries: list[bool]
    """The same for each output."""
    batch: Any = None
    """The `Batch` of the pass that it is part of."""
    saved: tuple[list[Any], list[Any]] | None = None
    """The inputs and outputs, from a pass in training mode until `backward` has used them."""
    labels: dict[int, Label] = field(default_factory=dict)
    inference_form: InferenceForm | None = None
    serial: int = field(default_factory=_serial.__next__)
    """Higher than that of every tape node before it."""

    @property
    def sources(self) -> "list[Origin | None]":
        return [x.origin() if isinstance(x, Held) else x for x in self.links]

    @property
    def name(self) -> str:
        return f"{self.op.name}#{self.serial}"

    def output_name(self, index: int) -> str:
        return f"{self.name}:{index}"

    def __repr__(self) -> str:
        return f"<{self.name}>"


@contextmanager
def no_record() -> Iterator[None]:
    """Operators applied in this block, by this thread, leave no record.

    Example:
        >>> with autograd.no_record():
        ...     print((w * 2).creator)
        None
    """
    token = recording.set(False)
    try:
        yield
    finally:
        recording.reset(token)


@contextmanager
def differentiating() -> Iterator[None]:
    """In this block, this thread records and keeps values for `backward`, whatever the mode."""
    tokens = recording.set(True), keeping.set(True)
    try:
        yield
    finally:
        recording.reset(tokens[0])
        keeping.reset(tokens[1])


@contextmanager
def tracing() -> Iterator[None]:
    before = Mode.training, Mode.tracing
    Mode.training, Mode.tracing = False, True
    try:
        yield
    finally:
        Mode.training, Mode.tracing = before
