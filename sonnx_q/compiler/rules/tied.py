"""An embedding table that is also the output layer's weights is held once, packed for the GEMM."""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from sonnx_q.compiler.fingerprint import fingerprint
from sonnx_q.compiler.registry import Lowering, Order, lowering
from sonnx_q.compiler.rules.gemm import gemm_of
from sonnx_q.compiler.rules.weights import blocked_matrix, dequantization_of
from sonnx_q.compiler.step import Resources, Step
from sonnx_q.formats.dtypes import FLOAT32
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import fixed_shape
from sonnx_q.kernels import gemm
from sonnx_q.kernels.kernel import Kernel
from sonnx_q.ops.registry import INTERNAL, attributes

TIED_TO = "tied_to"
"""In a Gather's `meta`: the MatMul or Gemm that multiplies by its table, transposed."""


def mark_tied_tables(graph: ir.Graph, nodes: Sequence[ir.Node]) -> None:
    analysis, products = Lowering(graph, fast=False), defaultdict(list)
    standard = [node for node in nodes if node.domain in ("", INTERNAL)]
    for node in standard:
        if (table := _transposed_weights(analysis, node)) is not None:
            products[fixed_shape(table)].append((node, table))
    for node in standard:
        if node.op_type != "Gather" or attributes(node)["axis"] != 0:
            continue
        [table] = operands(node, 1)
        for product, other in products[fixed_shape(table)] if analysis.is_constant(table) else ():
            if fingerprint(analysis, table) == fingerprint(analysis, other) and _packs(analysis, product):
                node.meta[TIED_TO] = product


def _transposed_weights(analysis: Lowering, node: ir.Node) -> ir.Value | None:
    if node.op_type not in ("MatMul", "Gemm") or len(fixed_shape(w := operands(node, 2)[1]) or ()) != 2:
        return None
    if not analysis.is_constant(w) or analysis.is_constant(node.outputs[0]):
        return None
    if attributes(node).get("transB"):
        return w
    turn = analysis.producer(w, "Transpose")
    return turn.inputs[0] if turn and attributes(turn)["perm"] in (None, (1, 0)) else None


def _packs(analysis: Lowering, product: ir.Node) -> bool:
    """Whether its packed weights give the table's values, and a quantized table stays narrow in them."""
    x, w, bias = operands(product, 3)
    if (bias is not None and not analysis.is_constant(bias)) or dequantization_of(x) is not None:
        return False
    matrix = blocked_matrix(analysis, w, bool(attributes(product).get("transB")))
    stays_narrow = dequantization_of(w) is None or not isinstance(matrix, str)
    return stays_narrow and gemm_of(analysis, product, fast=False) is not None


@lowering("Gather", order=Order.FUSION)
@lowering("Gather", domain=INTERNAL, order=Order.FUSION)
def _gather_tied(analysis: Lowering, node: ir.Node) -> Step | None:
    product: ir.Node | None = node.meta.get(TIED_TO)
    if product is None or product.graph is None:  # a rewrite may have replaced it
        return None
    if (call := gemm_of(analysis, product, analysis.fast)) is None:
        return None

    def kernel(resources: Resources) -> Kernel:
        [packed], dtype = call.packed(analysis, resources), dtype_of(call.w) or FLOAT32
        return gemm.gather_columns(packed, dtype, or_zeros=node.domain == INTERNAL)

    return Step(kernel, [node.inputs[1]], node.outputs)
