"""Changes to a decoder's graph that leave its logits as they are, and let it be fed in any pieces."""

import onnx_ir as ir

from sonnx_q.generation.roles import key_of
from sonnx_q.graph.edit import discard
from sonnx_q.graph.nodes import all_nodes, subgraphs_of
from sonnx_q.graph.shapes import entries_of
from sonnx_q.passes.constants import Constants
from sonnx_q.passes.simplify import passed_on

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def keep_whole_windows(model: ir.Model) -> None:
    """A cache that forgets what has left the window could not be rewound. The window applies all the same."""
    for node in all_nodes(model):
        if node.op_type == "GroupQueryAttention" and node.attributes.get_int("sliding_window_cache"):
            del node.attributes["sliding_window_cache"]
            for past in node.inputs[3:5]:
                if past is not None and past.is_graph_input() and past.shape is not None:
                    past.shape = ir.Shape([None if axis == 2 else n for axis, n in enumerate(past.shape)])


def drop_state_casts(graph: ir.Graph, output_names: list[str]) -> None:
    """A half-precision graph with float32 inputs and outputs would convert its whole cache twice a token."""
    inputs = {key_of(x.name): x for x in graph.inputs}
    for y, name in zip(list(graph.outputs), output_names, strict=True):
        node, past = y.producer(), inputs.get(key_of(name))
        if node is None or past is None or node.op_type != "Cast":
            continue
        if (inner := node.inputs[0]) is None or inner.is_graph_output() or inner.producer() is None:
            continue
        if passed_on(node) is None:
            casts = [reader for reader in past.consumers() if reader.op_type != "Shape"]
            narrows = all(each.op_type == "Cast" and each.outputs[0].type == inner.type for each in casts)
            if not narrows or inner.dtype not in _HALVES or y.dtype != ir.DataType.FLOAT or y.uses():
                continue
            past.type = inner.type
            for cast in casts:
                cast.outputs[0].replace_all_uses_with(past)
                discard(cast.outputs[0])
        y.replace_all_uses_with(inner, replace_graph_outputs=True)
        discard(y)


def rotary_switch(graph: ir.Graph, final_length: ir.Value) -> int | None:
    """The length beyond which LongRoPE takes other tables for all positions, if the graph has it.

    The graph asks for the length so far. It is given `final_length` instead, which all chunks agree on.
    """
    constants = Constants()
    for node in graph:
        test = node.inputs[0].producer() if node.op_type == "If" and node.inputs[0] else None
        if test is None or test.op_type != "Greater" or (length := test.inputs[0]) is None:
            continue
        tables = (y for branch in subgraphs_of(node) for y in branch.outputs)
        entries, limit = entries_of(length), constants.integers(test.inputs[1])
        is_size = entries is not None and entries.size == 1 and isinstance(entries.item(), str)
        if is_size and limit and all(map(constants.is_constant, tables)):
            final_length.type, final_length.shape = length.type, length.shape
            test.replace_input_with(0, final_length)
            graph.inputs.append(final_length)
            discard(length)
            return limit[0]
    return None
