"""Run any model on the tape. Gradients stop at the operators that have none."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from sonnx_q.eager.interpreter import TapeInterpreter
from sonnx_q.eager.tape import differentiating
from sonnx_q.eager.tensor import Tensor, constant
from sonnx_q.eager.unroll import UNROLLED
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.registry import Operator
from sonnx_q.passes.for_the_tape import normalize_for_the_tape
from sonnx_q.passes.seeds import Seeds
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.runtime.feeds import Port

DOMAIN = "sonnx_q.custom"


def parameter(values: Array) -> Tensor:
    return Tensor(data=values, stores_grad=True)


class Differentiable(TapeInterpreter):
    """Takes over the model. Subgraphs are unrolled as they run, so a subclass's hooks hold inside them."""

    def __init__(self, model: ir.Model) -> None:
        self._ports = {x: Port(x) for x in model.graph.inputs if x.const_value is None}
        self.graph = normalize_for_the_tape(model)
        self._seeds = Seeds(self.graph)

    def forward(self, data: Calibration, number: int) -> list[Tensor]:
        """The outputs for one feed, with the random numbers that `outputs_of` draws for it."""
        feed = data.feed(number)
        self._seeds.set(number)
        with differentiating():
            return self.run(
                self.graph, {x: constant(port.accept(feed[str(x.name)])) for x, port in self._ports.items()}
            )

    def compute(
        self, node: ir.Node, op: Operator, inputs: list[Any], attributes: Mapping[str, Any]
    ) -> Sequence[Tensor]:
        if op.name in UNROLLED:
            if len(results := UNROLLED[op.name](*inputs, **attributes)) == len(node.outputs):
                return results
        elif op.gradient_rule is None:
            inputs = [None if x is None else constant(x.data) for x in inputs]
        return super().compute(node, op, inputs, attributes)
