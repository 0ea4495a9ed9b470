"""Internal composites stay whole on the tape. A file gets their decompositions."""

import onnx_ir as ir

from sonnx_q.graph.builder import Inserter
from sonnx_q.graph.edit import Names
from sonnx_q.graph.nodes import attributes_of, nodes_of
from sonnx_q.ops.registry import find, trained_whole
from sonnx_q.passes.normalize import infer_node


class _TypedInserter(Inserter):
    """An expansion asks for the types and sizes of what it has made."""

    made: tuple[ir.Value, ...] = ()

    def add(self, node: ir.Node) -> tuple[ir.Value, ...]:
        outputs = super().add(node)
        infer_node(node, find(node.op_type))
        self.made += outputs
        return outputs


def decompose_composites(graph: ir.Graph) -> None:
    composites, names = trained_whole(), Names(graph)
    for node in nodes_of(graph):
        if (node.domain, node.op_type) in composites and node.graph is not None:
            [y] = node.outputs
            g = _TypedInserter(node, names, str(node.name), home=graph)
            [result] = find(node.op_type, node.domain).form([g, *node.inputs], attributes_of(node), 1)
            y.replace_all_uses_with(result, replace_graph_outputs=True)
            node.graph.remove(node, safe=True)
            result.name, result.type, result.shape = y.name, y.type, y.shape
            for value in g.made:
                if value is not result:  # inference has its own symbols, which mean nothing to others
                    value.shape = None
