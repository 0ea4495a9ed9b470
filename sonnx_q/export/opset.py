"""The lowest opset whose schemas accept a graph's operators, attributes and types."""

from collections.abc import Collection

import onnx_ir as ir

from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.graph.nodes import nodes_of
from sonnx_q.graph.repair import newest_opset
from sonnx_q.graph.schemas import lowest_opset, schema_of
from sonnx_q.ops.registry import find

LOWEST = 21
_LOWEST_KEPT = 13
_OF_OPSET_29 = ("Pack", "Unpack", "DequantizePacked")


def lowest_for(imported: Collection[int], asked: int | None) -> int:
    """Where the search starts: at the opset of the files that were imported, if there are any."""
    own = max(_LOWEST_KEPT, *imported) if imported else LOWEST
    return min(own, asked) if isinstance(asked, int) and asked >= LOWEST else own


def opset_of(node: ir.Node, lowest: int) -> int | None:
    """For a node of the default domain. It is 0 for the few that only ONNX Runtime knows there."""
    if schema_of(node.op_type, newest_opset("")) is None:
        return 0
    return lowest_opset(node, max([lowest, *find(node.op_type).upgrades]))


def opsets_for(graph: ir.Graph, asked: int | None, lowest: int) -> dict[str, int]:
    newest = newest_opset("")
    if asked is not None and not (isinstance(asked, int) and lowest <= asked <= newest):
        raise InputError(
            f"opset is {asked!r}; expected None, or a number from {min(lowest, LOWEST)} to {newest}"
        )
    opsets = {"": asked or lowest}
    for node in nodes_of(graph):
        if node.domain:
            opsets[node.domain] = newest_opset(node.domain)
            continue
        if (needed := opset_of(node, lowest)) == 0:
            if node.op_type in _OF_OPSET_29:
                raise UnsupportedError(f"the graph needs {node.op_type}, which needs onnx 1.24 or newer")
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
