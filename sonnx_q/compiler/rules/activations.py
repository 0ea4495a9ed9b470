"""The activations that are one instruction of the kernels."""

import math
from typing import NamedTuple

import onnx_ir as ir

from sonnx_q.graph.nodes import operands
from sonnx_q.ops.registry import attributes
from sonnx_q.passes.analysis import Analysis


class Activation(NamedTuple):
    x: ir.Value
    name: str
    low: float = -math.inf
    high: float = math.inf


def activation_of(analysis: Analysis, y: ir.Value) -> Activation | None:
    node = analysis.producer(y, "Relu", "Clip", "Gelu", "HardSwish", "Swish")
    if node is None:
        return None
    (x, low, high), attrs = operands(node, 3), attributes(node)
    match node.op_type:
        case "Relu":
            return Activation(x, "clip", 0)
        case "Clip":
            least, most = (
                analysis.scalar(low) if low else -math.inf,
                analysis.scalar(high) if high else math.inf,
            )
            return (
                None
                if least is None or most is None or not least <= most
                else Activation(x, "clip", least, most)
            )
        case "Gelu" if attrs["approximate"] in ("none", "tanh"):
            return Activation(x, "gelu" if attrs["approximate"] == "none" else "gelu_tanh")
        case "HardSwish":
            return Activation(x, "hard_swish")
        case "Swish" if attrs["alpha"] == 1:
            return Activation(x, "silu")
    return None
