"""Attention whose batch and heads are one axis, and are apart only while a mask is applied, as in BART."""

from collections.abc import Sequence

import onnx_ir as ir

from sonnx_q.graph.nodes import operands
from sonnx_q.graph.shapes import Size, listed_entries, sizes_of
from sonnx_q.ops.composing import ints
from sonnx_q.passes.analysis import Analysis
from sonnx_q.passes.fuse.fusion import Fusion


def _target(reshape: ir.Node) -> list[Size | None]:
    return listed_entries(reshape.inputs[1]) or []


def _matrices(analysis: Analysis, x: ir.Value) -> Size | None:
    """The size of the merged axis, as the graph asks for it."""
    if (turn := analysis.producer(x, "Transpose")) and turn.attributes.get_ints("perm", [1])[0] == 0:
        [x] = operands(turn, 1)
    reshape = analysis.producer(x, "Reshape")
    asked = (_target(reshape) or [None])[0] if reshape else None
    return asked if isinstance(asked, str) else (sizes_of(x) or (None,))[0]


def only_splits_heads(analysis: Analysis, split: ir.Node, merge: ir.Node, heads: Sequence[ir.Value]) -> bool:
    """Whether the Reshapes go from [batch * heads, queries, keys] to four axes and back."""
    sizes, apart, merged = sizes_of(split.inputs[0]) or (), _target(split), _target(merge)
    if (len(sizes), len(apart), len(merged)) != (3, 4, 3) or not [*sizes[1:]] == apart[2:] == merged[1:]:
        return False
    are_sizes = all(isinstance(n, str) or (n is not None and n > 0) for n in apart[:2])
    return are_sizes and len({_matrices(analysis, x) for x in heads}) == 1


def _reshaped(fusion: Fusion, x: ir.Value, reshape: ir.Node, kept: int) -> ir.Value:
    """`x` with its last two axes, behind the first `kept` entries of the Reshape's target."""

    def sizes(count: int) -> ir.Value:
        return ir.val(f"{x.name}~sizes", ir.DataType.INT64, [count])

    front = fusion.node("Slice", reshape.inputs[1], ints(0), ints(kept), like=sizes(kept))
    back = fusion.node("Shape", x, start=-2, like=sizes(2))
    target = fusion.node("Concat", front, back, axis=0, like=sizes(kept + 2))
    shape = [*(sizes_of(reshape.outputs[0]) or ())[:kept], *(sizes_of(x) or ())[-2:]]
    return fusion.node("Reshape", x, target, allowzero=1, like=ir.val(str(x.name), x.dtype, shape))


def split_heads(fusion: Fusion, x: ir.Value, split: ir.Node) -> ir.Value:
    return _reshaped(fusion, x, split, 2)


def merge_heads(fusion: Fusion, y: ir.Value, merge: ir.Node) -> ir.Value:
    return _reshaped(fusion, y, merge, 1)
