"""Add named nodes and constants to a model that will be written out again."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.builder import Inserter
from sonnx_q.graph.edit import Names, Slot, discard
from sonnx_q.graph.nodes import operands


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.graph = model.graph
        self.names = Names(model.graph)

    def before(self, node: ir.Node, stem: str | None) -> Inserter:
        return Inserter(node, self.names, str(stem))

    def after(self, value: ir.Value, graph: ir.Graph) -> Inserter:
        """Makes nodes that come before every reader of `value` in `graph`."""
        nodes, producer = list(graph), value.producer()
        position = nodes.index(producer) + 1 if producer is not None and producer.graph is graph else 0
        return self.before(nodes[position], value.name)

    def shared_by(self, nodes: Sequence[ir.Node]) -> Inserter:
        """Makes constants that all of `nodes` can read."""
        is_local = all(node.graph is nodes[0].graph for node in nodes)
        return Inserter(nodes[0], self.names, "shared", None if is_local else self.graph)

    def connect(self, slots: Iterable[Slot], value: ir.Value) -> None:
        """Make `slots` read `value`, and remove what only they read before."""
        for node, index in list(slots):
            if index >= len(node.inputs):
                node.resize_inputs(index + 1)
            old = node.inputs[index]
            if old is not None and value.type is None:
                value.type, value.shape = old.type, old.shape
            node.replace_input_with(index, value)
            discard(old)

    def set_constant(self, slots: Sequence[Slot], array: Array, suffix: str) -> None:
        """Give `slots` a constant of their own: others may share the one that they read."""
        node, index = slots[0]
        old = operands(node, index + 1)[index]
        g = self.shared_by([node for node, _ in slots])
        self.connect(slots, g.constant(np.array(array, order="C"), f"{(old or node).name}_{suffix}"))
