"""Do a pointwise convolution before the upsampling that feeds it, on fewer pixels.

Both are linear, one across channels and one across pixels, so only the grouping of their sums changes:

    Conv(Concat(Resize(a), b), W)  =  Resize(Conv(a, W[:, :A])) + Conv(b, W[:, A:])
"""

import math
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.graph.builder import Builder
from sonnx_q.graph.edit import discard
from sonnx_q.graph.nodes import dtype_of, error_context, operands, subgraphs_of
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.composing import ints, known_size
from sonnx_q.ops.registry import attributes
from sonnx_q.passes.analysis import Analysis
from sonnx_q.passes.normalize import normalize_node

# With fewer, or with less growth, the products saved cost less than one more pass over the result.
_FEWEST_CHANNELS, _LEAST_GROWTH = 32, 2


def upsample_last(graph: ir.Graph, outer: Analysis | None = None) -> None:
    """In place, on a simplified graph and its bodies."""
    analysis = Analysis(graph) if outer is None else outer.inside(graph)
    for node in list(graph):
        for body in subgraphs_of(node):
            upsample_last(body, analysis)
        if node.op_type == "Conv" and not node.domain:
            with error_context(node, InvalidModelError):
                _reorder(analysis, node)


def _is_pointwise(analysis: Analysis, conv: ir.Node) -> bool:
    (x, w, bias), attrs = operands(conv, 3), attributes(conv)
    sizes = sizes_of(w) or ()
    return (
        dtype_of(x) == FLOAT32
        and all(map(analysis.is_constant, (w, bias or w)))
        and len(sizes) == len(sizes_of(x) or ()) > 2
        and sizes[1] == known_size(x, 1)
        and {attrs["group"], *sizes[2:], *(attrs["strides"] or ())} == {1}
        and not any(attrs["pads"] or ())
    )


def _growth(analysis: Analysis, resize: ir.Node) -> tuple[Array | None, Array | None] | None:
    """The scales or the sizes of the spatial axes, if it surely enlarges those and leaves the others."""
    (x, _, scales, _), attrs = operands(resize, 4), attributes(resize)
    before, after = sizes_of(x), sizes_of(resize.outputs[0])
    if not before or not after or attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        return None
    if scales is not None and sizes_of(scales) != (0,):
        axes = list(attrs["axes"] or range(len(before)))
        if not analysis.is_constant(scales) or sizes_of(scales) != (len(axes),):
            return None
        factors = np.ones(len(before), FLOAT32)
        factors[axes] = analysis.array(scales)
        return (factors[2:], None) if (factors[:2] == 1).all() and factors.prod() >= _LEAST_GROWTH else None
    pixels = [n for n in (*before[2:], *after[2:]) if isinstance(n, int)]
    half = len(before) - 2
    if before[:2] != after[:2] or len(pixels) != 2 * half or attrs["keep_aspect_ratio_policy"] != "stretch":
        return None
    grows = math.prod(pixels[half:]) >= _LEAST_GROWTH * math.prod(pixels[:half])
    return (None, ints(*pixels[half:])) if grows else None


def _reorder(analysis: Analysis, conv: ir.Node) -> None:
    x, w, bias = operands(conv, 3)
    if analysis.producer(x, "Concat", "Resize", readers=1) is None or not _is_pointwise(analysis, conv):
        return
    concat, rank = analysis.producer(x, "Concat"), len(sizes_of(w) or ())
    if concat is not None and attributes(concat)["axis"] not in (1, 1 - rank):
        return
    parts = [x] if concat is None else operands(concat, len(concat.inputs))
    widths = [known_size(part, 1) or 0 for part in parts]
    resizes = [analysis.producer(part, "Resize", readers=1) for part in parts]
    growths = [
        _growth(analysis, resize) if resize is not None and width >= _FEWEST_CHANNELS else None
        for resize, width in zip(resizes, widths, strict=True)
    ]
    # Add would broadcast parts that Concat refuses, so they must be known to fit.
    frames = {(sizes[0], *sizes[2:]) if (sizes := sizes_of(part)) else None for part in parts}
    if len(frames) > 1 or not all(widths) or not any(growths) or analysis.is_constant(x):
        return

    g, terms, ends = Builder(conv, normalize_node), [], np.cumsum(widths)
    rest: list[tuple[ir.Value, ir.Value]] = []
    for part, resize, growth, width, end in zip(parts, resizes, growths, widths, ends, strict=True):
        filters = g("Slice", w, ints(end - width), ints(end), ints(1))
        if resize is None or growth is None:
            rest.append((part, filters))
            continue
        options: dict[str, Any] = attributes(resize) | {"axes": tuple(range(2, rank))}
        terms.append(g("Resize", g("Conv", resize.inputs[0], filters), None, *growth, **options))
    total = reduce(lambda a, b: g("Add", a, b), terms)
    if rest:  # last, so that what follows joins its epilogue
        joined = (
            g("Concat", *each, axis=1) if len(each) > 1 else each[0] for each in zip(*rest, strict=True)
        )
        total = g("Add", g("Conv", *joined, bias), total)
    elif bias is not None:
        total = g("Add", total, g("Reshape", bias, ints(-1, *[1] * (rank - 2))))
    total.shape = conv.outputs[0].shape  # later nodes share its symbols
    g.replace_with([total])
    discard(x)
