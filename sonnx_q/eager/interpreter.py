"""Run a normalized graph on the tape."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from sonnx_q.eager.tensor import Tensor, apply, constant
from sonnx_q.ops.interpreter import Interpreter
from sonnx_q.ops.registry import Operator


class TapeInterpreter(Interpreter):
    """Its values are Tensors."""

    def constant(self, value: ir.Value) -> Tensor:
        return constant(super().constant(value))

    def compute(
        self, node: ir.Node, op: Operator, inputs: list[Any], attributes: Mapping[str, Any]
    ) -> Sequence[Tensor]:
        return apply(op, inputs, attributes, len(node.outputs))
