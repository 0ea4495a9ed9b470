"""What a composition refuses: options that are not implemented, and inputs that its parts would let pass."""

from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError, InvalidModelError, UnsupportedError
from sonnx_q.formats.dtypes import Array, DType
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.composing import ints
from sonnx_q.ops.registry import INTERNAL, operator


def refuse(**features: Any) -> None:
    """Inputs and attributes that are valid, but not implemented, must be absent or zero."""
    if used := [name for name, given in features.items() if given]:
        raise UnsupportedError(f"{', '.join(used)} is not implemented")


def check_pairs(**pairs: tuple[Value | None, Value | None]) -> None:
    for name, (one, other) in pairs.items():
        if (one is None) != (other is None):
            raise InvalidModelError(f"{name} and the input after it must both be given, or neither")


def require(g: Builder, x: Value, holds: Value, message: str) -> Value:
    """The integers `x`, in a run where all of `holds` is true. Any other run fails with `message`."""
    faults = g("ReduceSum", g("Cast", g("Not", holds), to=7), keepdims=0)
    return g("Require", g("Unsqueeze", x, ints(0)), faults, domain=INTERNAL, message=message)


@operator("Require", domain=INTERNAL)
def _require(only: Array, faults: Array, *, message: str) -> Array:
    """Entry `faults` of a list of one. Its step is a gather, which leaves any other index to this error."""
    if faults:
        raise InputError(message)
    return np.asarray(only[0])


@_require.types
def _(only: DType | None, faults: DType | None, *, message: str) -> list[DType | None]:
    return [only]


@_require.shapes
def _(node: ir.Node) -> None:
    if sizes := sizes_of(node.inputs[0]):
        node.outputs[0].shape = ir.Shape(sizes[1:])
