"""A LoRA step does little arithmetic for each node, so the interpreter's time for a node counts."""

from collections.abc import Container, Hashable

import numpy as np
import onnx_ir as ir

from sonnx_q.finetune.lora import Lora, names_of
from sonnx_q.graph.edit import discard, only_use
from sonnx_q.graph.nodes import attributes_of, constant_of, dtype_of, make_attributes, operands
from sonnx_q.graph.shapes import MOST_FOLLOWED, sizes_of
from sonnx_q.ops.low_rank import low_rank
from sonnx_q.ops.registry import find


def _only_reader(node: ir.Node | None, op_type: str) -> ir.Node | None:
    use = None if node is None else only_use(node.outputs[0])
    return use[0] if use is not None and use[0].op_type == op_type else None


def fuse_adapters(graph: ir.Graph, lora: Lora) -> None:
    """What `insert_adapters` wrote becomes one node."""
    for down, up in ([graph.initializers[name] for name in names_of(layer)] for layer in lora.layers):
        for first in down.consumers():
            second = _only_reader(_only_reader(first, "Mul"), "MatMul")
            if second is None:
                continue
            total = _only_reader(second, "Add")
            last, base = (second, ()) if total is None else (total, total.inputs[:1])
            attributes = make_attributes({"scale": lora.alpha / lora.rank})
            [y] = last.outputs
            result = ir.Value(name=y.name, type=y.type, shape=y.shape)
            inputs = [first.inputs[0], down, up, *base]
            last.append(
                ir.Node(low_rank.domain, low_rank.name, inputs, attributes, outputs=[result], name=last.name)
            )
            y.replace_all_uses_with(result, replace_graph_outputs=True)
            discard(y)


def _operand_key(x: ir.Value | None, own_names: Container[str | None]) -> Hashable:
    if x is None or x.name in own_names or dtype_of(x) != np.int64 or (array := constant_of(x)) is None:
        return x
    return (array.shape, array.tobytes()) if array.size <= MOST_FOLLOWED else x


def _key(node: ir.Node, own_names: Container[str | None]) -> Hashable | None:
    attributes = attributes_of(node)
    if node.op_type == "Shape" and (sizes := sizes_of(operands(node, 1)[0])):
        asked = sizes[attributes.get("start") : attributes.get("end")]
        if not any(isinstance(size, int) for size in asked):  # a fixed batch size may be changed in a run
            return asked
    is_plain = all(isinstance(x, int | float | str | tuple) for x in attributes.values())
    if not is_plain or find(node.op_type, node.domain).random:
        return None
    return node.op_identifier(), repr(attributes), *(_operand_key(x, own_names) for x in node.inputs)


def share_among_layers(graph: ir.Graph, own_names: Container[str | None]) -> None:
    """Each decomposition works out the same positions and lengths. Only the first still does."""
    made: dict[Hashable, ir.Value] = {}
    for node in list(graph):
        if len(node.outputs) != 1 or (y := node.outputs[0]).name in own_names:
            continue
        if (key := _key(node, own_names)) is None:
            continue
        if (earlier := made.setdefault(key, y)) is not y:
            y.replace_all_uses_with(earlier, replace_graph_outputs=True)
            graph.remove(node, safe=True)
