"""One entry of a plan, before it is built."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import onnx_ir as ir

from sonnx_q.formats.dtypes import Array
from sonnx_q.kernels.kernel import Kernel, Weights
from sonnx_q.kernels.machine import PackedWeights, Plan


class Derived(NamedTuple):
    """A constant operand that is made from the model's weights, once for all plans that use this `key`."""

    key: Hashable
    make: Callable[[], Array]


Operand: TypeAlias = ir.Value | Array | Derived | None


class Resources(Protocol):
    """What a kernel may ask for while its step is built. By then it is certain that the step is needed."""

    def packed(self, key: Hashable, make: Callable[[], Weights]) -> PackedWeights:
        """Packed once for all steps, of all the model's plans, that use this `key`."""

    def body(self, graph: ir.Graph, captured: Sequence[ir.Value]) -> Plan:
        """A plan that takes the graph's inputs, and then `captured`."""


@dataclass
class Step:
    """It stands for every node between its inputs and its outputs.

    Where the kernel does not support what it is given, those nodes run by their definitions. That gives the
    right result for an unusual input, and the right error for a wrong one.
    """

    kernel: Kernel | Callable[[Resources], Kernel] | None
    """None for a step that always runs in Python."""
    inputs: Sequence[Operand]
    outputs: Sequence[ir.Value]
    fallback: tuple[ir.Node, Callable[..., Any]] | None = None
    """In place of those definitions: a node to name, and a function for the output or their tuple."""
    detail: str = ""
    note: str = ""
    """Why the step runs in Python, or why a quantized node missed its fast kernel."""
    neighbour: int | None = None
    """For a kernel that can be `placed`: the input that receives the previous part of the same Concat."""
