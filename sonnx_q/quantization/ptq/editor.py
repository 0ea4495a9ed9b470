"""Add named nodes and constants to a model that will be written out again."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.edit import Names, discard
from sonnx_q.graph.nodes import constant_value, make_attributes
from sonnx_q.quantization.ptq.layers import Slot


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.graph = model.graph
        self.names = Names(model.graph)

    def constant(self, name: str, array: Array | np.generic) -> ir.Value:
        value = constant_value(np.array(array, order="C"), self.names.value(name))
        self.graph.register_initializer(value)
        return value

    def node(
        self,
        before: ir.Node,
        name: str,
        op_type: str,
        *inputs: ir.Value | Array | np.generic,
        domain: str = "",
        output_count: int = 1,
        **attributes: Any,
    ) -> ir.Value:
        """The first output of a new node. Arrays become constants."""
        operands = [x if isinstance(x, ir.Value) else self.constant(f"{name}_operand", x) for x in inputs]
        outputs = [ir.Value(name=self.names.value(name)) for _ in range(output_count)]
        node = ir.Node(domain, op_type, operands, make_attributes(attributes), outputs=outputs)
        node.name = self.names.node(f"{name}_{op_type}")
        self.graph.opset_imports.setdefault(domain, 1)
        assert isinstance(before.graph, ir.Graph)
        before.graph.insert_before(before, node)
        return outputs[0]

    def first_reader(self, value: ir.Value) -> ir.Node:
        """The place for a node that must come before every reader of a value of the main graph."""
        nodes = list(self.graph)
        return nodes[0 if (producer := value.producer()) is None else nodes.index(producer) + 1]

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

    def set_constant(self, slot: Slot, array: Array, suffix: str) -> None:
        """Give one slot a constant of its own: others may share the one that it reads."""
        node, index = slot
        old = node.inputs[index] if index < len(node.inputs) else None
        self.connect([slot], self.constant(f"{node.name if old is None else old.name}_{suffix}", array))
