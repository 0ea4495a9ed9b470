"""Linear attention and causal convolution."""

import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, lowering
from sonnx_q.compiler.step import Step
from sonnx_q.kernels import recurrence
from sonnx_q.ops.registry import INTERNAL, attributes


@lowering("LinearRecurrence", domain=INTERNAL)
def _linear_attention(analysis: Lowering, node: ir.Node) -> Step:
    return Step(recurrence.linear_attention(attributes(node)["scale"]), node.inputs, node.outputs)


@lowering("CausalConv", domain=INTERNAL)
def _causal_convolution(analysis: Lowering, node: ir.Node) -> Step:
    attrs = attributes(node)
    return Step(
        recurrence.causal_convolution(attrs["dilation"], bool(attrs["silu"])), node.inputs, node.outputs
    )
