"""Attention, rotary embedding and the KV cache."""

import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, lowering
from sonnx_q.compiler.step import Step
from sonnx_q.formats.dtypes import numpy_type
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
    return Step(attention.KV_APPEND, node.inputs, node.outputs)


@lowering("Rotate", domain=INTERNAL)
def _rotate(analysis: Lowering, node: ir.Node) -> Step:
    return Step(attention.rotate(**attributes(node)), node.inputs, node.outputs)
