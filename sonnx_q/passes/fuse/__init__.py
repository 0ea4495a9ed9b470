"""Raise the ways in which exporters spell an operation out to one node each."""

import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.edit import discard
from sonnx_q.graph.nodes import error_context, subgraphs_of
from sonnx_q.passes.analysis import Analysis
from sonnx_q.passes.fuse import activations, attention, norms, rotary
from sonnx_q.passes.fuse.fusion import Fusion, Recogniser

_RECOGNISERS: dict[str, tuple[Recogniser, ...]] = {
    "MatMul": (attention.recognise,),
    "Concat": (rotary.recognise_by_pair,),
    "Add": (rotary.recognise_by_channel, norms.recognise),
    "Mul": (norms.recognise, activations.recognise),
    "Div": (norms.recognise, activations.recognise),
}
"""By the operator with which a spelling ends. The first that matches wins."""


def fuse(graph: ir.Graph, outer: Analysis | None = None) -> None:
    """In place, on a simplified graph. Going backwards meets a pattern before any part of it."""
    analysis = Analysis(graph) if outer is None else outer.inside(graph)
    for node in reversed(list(graph)):
        for body in subgraphs_of(node):
            fuse(body, analysis)
        recognisers = () if node.domain or node.graph is None else _RECOGNISERS.get(node.op_type, ())
        if not recognisers or analysis.is_constant(node.outputs[0]):
            continue
        with error_context(node, InvalidModelError):
            for recognise in recognisers:
                fusion = Fusion(analysis, node)
                if (result := recognise(fusion, node)) is not None:
                    fusion.replace_with(result)
                    discard(node.outputs[0])
                    break
