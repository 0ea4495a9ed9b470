"""Write the packed layers of a model with adapters as the nodes that its file had."""

from typing import Any

import onnx_ir as ir

from sonnx_q.errors import UnsupportedError
from sonnx_q.graph.builder import Inserter
from sonnx_q.graph.edit import Names, discard
from sonnx_q.graph.nodes import attributes_of, nodes_of
from sonnx_q.ops.contrib.packed_layer import packed_layer


def unpack_layers(graph: ir.Graph, decompose: bool) -> None:
    layers = [x for x in nodes_of(graph) if (x.domain, x.op_type) == (packed_layer.domain, packed_layer.name)]
    names, stored = Names(graph), dict[str | None, ir.Value]()
    for packed in layers:
        own, g = attributes_of(packed)["layer"].graph, Inserter(packed, names, str(packed.name), home=graph)
        values: dict[Any, Any] = {None: None, own.inputs[0]: packed.inputs[0]}
        for name, x in own.initializers.items():
            if name not in stored:
                stored[name] = g.constant(x.const_value, name.rpartition("#")[0])
            values[x] = stored[name]
        for node in own:
            if decompose and node.domain:
                raise UnsupportedError(
                    f"{node.op_type} is packed beside its adapter; call merge_lora() first"
                )
            inputs, y = [values[x] for x in node.inputs], node.outputs[0]
            values[y] = g(node.op_type, *inputs, domain=node.domain, name=y.name, **attributes_of(node))
            values[y].producer().name = names.node(node.name or node.op_type)
        [old], new = packed.outputs, values[own.outputs[0]]
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name, new.type, new.shape = old.name, old.type, old.shape
        discard(old)
