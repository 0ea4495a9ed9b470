"""One entry of a plan, before it is built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx_ir as ir

from sonnx_q.formats.dtypes import Array

Operand: TypeAlias = ir.Value | Array | None
Settings: TypeAlias = dict[str, Any]


@dataclass
class Step:
    """It stands for every node between its inputs and its outputs.

    Whenever the native step declines what it is given, those nodes are replayed in Python, which gives the
    right result for an unusual input and the right error for a wrong one.
    """

    kind: str | None
    """As the native side knows it; None for a step that always runs in Python."""
    inputs: Sequence[Operand]
    outputs: Sequence[ir.Value]
    settings: Settings = field(default_factory=dict)
    weights: Callable[[], Settings] = dict
    """More settings, read only while the step is built, so that one weight at a time is in memory."""
    fallback: tuple[ir.Node, Callable[..., Any]] | None = None
    """In place of that replay: a node to name, and a function that gives an output or a tuple of them."""
    detail: str = ""
    note: str = ""
    """Why a quantized node missed its fast kernel."""
