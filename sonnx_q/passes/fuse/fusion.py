"""Put one node in the place of a pattern."""

from collections.abc import Callable
from typing import Any, TypeAlias

import onnx_ir as ir

from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.nodes import constant_value, describe, make_attributes
from sonnx_q.passes.analysis import Analysis

SOURCES = "sources"
"""The key in a raised node's `meta` for the nodes of the pattern. They are in no graph any more."""


class Fusion:
    """A pattern that ends at `root`. Types and shapes are taken from the values replaced."""

    def __init__(self, analysis: Analysis, root: ir.Node) -> None:
        self.analysis, self._root = analysis, root
        self._made: list[ir.Node] = []

    def node(
        self,
        op_type: str,
        *inputs: ir.Value | Array | None,
        domain: str = "",
        like: ir.Value | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """Its result has the type and the shape of `like`, by default of the root's."""
        like = like or self._root.outputs[0]
        operands = [x if x is None or isinstance(x, ir.Value) else constant_value(x) for x in inputs]
        result = ir.Value(name=f"{like.name}~{op_type}", type=like.type, shape=like.shape)
        node = ir.Node(
            domain, op_type, operands, make_attributes(attributes), outputs=[result], name=result.name
        )
        node.meta["origin"] = describe(self._root)
        self._made.append(node)
        return result

    def replace_with(self, result: ir.Value) -> None:
        """`result` is that of the last node made."""
        leaves = {x for node in self._made for x in node.inputs if x is not None}
        raised = next(
            (node for node in self._made[::-1] if node.domain), self._made[-1]
        )  # the rest are views
        raised.meta[SOURCES] = self.analysis.between(leaves, self._root.outputs)
        self.analysis.graph.insert_before(self._root, self._made)
        self._root.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)


Recogniser: TypeAlias = Callable[[Fusion, ir.Node], ir.Value | None]
"""It makes no node unless the pattern matches."""
