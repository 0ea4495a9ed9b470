"""The lowest opset whose schemas accept a graph's operators, attributes and types."""

import onnx_ir as ir

from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.graph.nodes import nodes_of
from sonnx_q.graph.repair import newest_opset
from sonnx_q.graph.schemas import lowest_opset, schema_of
from sonnx_q.ops.registry import find

LOWEST = 21


def opset_of(node: ir.Node) -> int | None:
    """For a node of the default domain. It is 0 for the few that only ONNX Runtime knows there."""
    if schema_of(node.op_type, newest_opset("")) is None:
        return 0
    return lowest_opset(node, max([LOWEST, *find(node.op_type).upgrades]))


def opsets_for(graph: ir.Graph, asked: int | None) -> dict[str, int]:
    newest = newest_opset("")
    if asked is not None and not (isinstance(asked, int) and LOWEST <= asked <= newest):
        raise InputError(f"opset is {asked!r}; expected None, or a number from {LOWEST} to {newest}")
    opsets = {"": asked or LOWEST}
    for node in nodes_of(graph):
        if node.domain:
            opsets[node.domain] = newest_opset(node.domain)
            continue
        if (needed := opset_of(node)) == 0:
            continue
        types = ", ".join(x.dtype.name.lower() for x in node.inputs if x is not None and x.dtype)
        if needed is None:
            raise UnsupportedError(f"no opset of ONNX has {node.op_type} on ({types})")
        if asked is not None and needed > asked:
            raise InputError(
                f"opset {asked} is too low: this {node.op_type} on ({types}) needs opset {needed}"
            )
        opsets[""] = max(opsets[""], needed)
    return opsets
