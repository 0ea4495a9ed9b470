"""Make the random nodes of two forms of a model draw the same numbers, so that they can be compared."""

import zlib

import onnx_ir as ir

from sonnx_q.graph.nodes import nodes_of
from sonnx_q.ops.registry import OPERATORS


class Seeds:
    """For the random nodes of a graph that have no seed of their own. Twins are matched by output name."""

    def __init__(self, graph: ir.Graph) -> None:
        operators = ((node, OPERATORS.get((node.domain, node.op_type))) for node in nodes_of(graph))
        self._nodes = [node for node, op in operators if op and op.random and "seed" not in node.attributes]

    def __len__(self) -> int:
        return len(self._nodes)

    def set(self, run: object) -> None:
        """Until it is called with another `run`, each node draws the same numbers every time."""
        for node in self._nodes:
            seed = zlib.crc32(f"{node.outputs[0].name} {run}".encode()) % 2**24  # exact as a float32
            is_integer = node.op_type == "Dropout"
            node.attributes.add(ir.AttrInt64("seed", seed) if is_integer else ir.AttrFloat32("seed", seed))
            node.meta.pop("bound", None)  # the interpreter's copy of the attributes
