"""From a loaded model to steps."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

import sonnx_q.compiler.rules  # noqa: F401 (registers them)
from sonnx_q.compiler.fingerprint import name_scopes
from sonnx_q.compiler.placement import place_parts
from sonnx_q.compiler.registry import Lowering, lowered_operators
from sonnx_q.compiler.rewrites import rewrite
from sonnx_q.compiler.step import Step
from sonnx_q.passes.canonical import canonicalize
from sonnx_q.passes.fuse import fuse
from sonnx_q.passes.loop_shapes import infer_loop_shapes
from sonnx_q.passes.normalize import normalize
from sonnx_q.passes.simplify import simplify
from sonnx_q.passes.upsampling import upsample_last


def optimized(
    model: ir.Model, overridden: Collection[str] = (), wanted: Sequence[str] | None = None
) -> ir.Graph:
    """Takes over the model. Raises KeyError for a `wanted` name that no value of its main graph has."""
    graph = normalize(model, overridden, lowered_operators())
    if wanted is not None:
        values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
        graph.outputs[:] = [values[name] for name in wanted]
    name_scopes(graph)
    infer_loop_shapes(graph)
    canonicalize(graph)
    simplify(graph)
    fuse(graph)
    upsample_last(graph)
    rewrite(graph)
    return graph


def select(lowering: Lowering) -> list[Step]:
    """From the outputs backwards, so nodes that are constant or inside another's step are never lowered."""
    needed = set(lowering.graph.outputs)
    chosen: list[Step] = []
    for node in reversed(lowering.graph):
        if any(y in needed and not lowering.is_constant(y) for y in node.outputs):
            for step in reversed(lowering.steps_for(node)):
                needed.update(x for x in step.inputs if isinstance(x, ir.Value))
                chosen.append(step)
    chosen.reverse()
    place_parts(lowering, chosen)
    return chosen
