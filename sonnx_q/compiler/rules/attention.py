"""Attention, rotary embedding and the KV cache."""

import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, lowering
from sonnx_q.compiler.step import Step
from sonnx_q.formats.dtypes import numpy_type
from sonnx_q.graph.nodes import operands, subgraphs_of
from sonnx_q.kernels import attention
from sonnx_q.ops.registry import INTERNAL, attributes
from sonnx_q.ops.sdpa import attention_stages


@lowering("SDPA", domain=INTERNAL)
def _sdpa(analysis: Lowering, node: ir.Node) -> Step:
    attrs, masks = (attention_stages.__kwdefaults__ or {}) | attributes(node), node.inputs[6:]
    kernel = attention.attention(
        scale=attrs["scale"],
        softcap=attrs["softcap"],
        grouped=bool(attrs["grouped"]),
        masks=attrs["mask_kinds"] or ["add"] * len(masks),
        fills=attrs["fills"],
        empty_rows=attrs["empty_rows"],
        rounded=numpy_type(attrs["rounded"]),
        rounds=attrs["rounds"],
    )
    return Step(kernel, node.inputs, node.outputs)


@lowering("GroupedHeads", domain=INTERNAL)
def _grouped_heads(analysis: Lowering, node: ir.Node) -> Step:
    return Step(attention.grouped_heads(attributes(node)["allowzero"]), node.inputs, node.outputs)


@lowering("KVAppend", domain=INTERNAL)
def _kv_append(analysis: Lowering, node: ir.Node) -> Step:
    [past] = operands(node, 1)
    is_only_reader = not past.is_graph_output() and all(
        (use.node is node and use.idx == 0) or use.node.op_type == "Shape" for use in past.uses()
    )
    overwrites = is_only_reader and past in analysis.main.inputs and _runs_once(node.graph, analysis.main)
    return Step(attention.kv_append(overwrites), node.inputs, node.outputs)


def _runs_once(graph: ir.Graph | None, main: ir.Graph) -> bool:
    """Whether it is `main`, or inside nothing but Ifs."""
    branches = (branch for node in main if node.op_type == "If" for branch in subgraphs_of(node))
    return graph is main or any(_runs_once(graph, branch) for branch in branches)


@lowering("Rotate", domain=INTERNAL)
def _rotate(analysis: Lowering, node: ir.Node) -> Step:
    return Step(attention.rotate(**attributes(node)), node.inputs, node.outputs)
