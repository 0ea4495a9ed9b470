"""The form of a graph that training interprets."""

import onnx_ir as ir

from sonnx_q.graph.nodes import nodes_of
from sonnx_q.ops.registry import trained_whole
from sonnx_q.ops.sdpa import sdpa
from sonnx_q.passes.constants import Constants
from sonnx_q.passes.normalize import normalize, normalize_node


def normalize_for_the_tape(model: ir.Model) -> ir.Graph:
    """Composites that have gradient rules stay whole."""
    graph, constants = normalize(model, keep=trained_whole(), share=False), Constants()
    for node in nodes_of(graph):
        # Stored keys and values are the weights of products, which may get quantizers.
        is_attention = (node.domain, node.op_type) == (sdpa.domain, sdpa.name)
        if is_attention and any(map(constants.is_constant, node.inputs[1:3])):
            normalize_node(node)
    return graph
