"""One node as a graph of its own, in operators that have definitions."""

from collections.abc import Sequence

import onnx_ir as ir

from sonnx_q.graph.nodes import describe
from sonnx_q.passes.normalize import normalize_node


def decomposed(node: ir.Node, inputs: Sequence[ir.Value | None], opset: int | None = None) -> ir.Graph:
    """`inputs` stand for the node's own. It is read in the form of `opset`, by default the newest."""
    outputs = [ir.Value(name=f"output {i}" if y.name else "") for i, y in enumerate(node.outputs)]
    copy = ir.Node(
        node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs, name=node.name
    )
    copy.meta["origin"] = describe(node)
    present = [x for x in inputs if x is not None]
    graph = ir.Graph(present, [y for y in outputs if y.name], nodes=[copy])
    normalize_node(copy, opset)
    return graph
