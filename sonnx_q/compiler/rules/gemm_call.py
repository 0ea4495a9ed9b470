"""A matrix product or a convolution as a GEMM: its geometry, which all kinds of weights share."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.fingerprint import fingerprint
from sonnx_q.compiler.registry import Lowering, NoKernel
from sonnx_q.compiler.rules.pools import window_of
from sonnx_q.compiler.step import Operand, Resources
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.nodes import error_context
from sonnx_q.graph.shapes import fixed_shape, sizes_of
from sonnx_q.kernels import gemm
from sonnx_q.kernels.kernel import Kernel, Weights
from sonnx_q.kernels.machine import PackedWeights, Unsupported
from sonnx_q.kernels.transposed import phases_of, transposed_convolution
from sonnx_q.ops.registry import attributes
from sonnx_q.ops.windows import windows_behind
from sonnx_q.passes.analysis import Analysis

Arrange: TypeAlias = Callable[[Array], Array]
"""From a node's weights to [groups, segments, length, columns]."""

MOST_DEPTHWISE_TAPS = 256  # float32 holds any sum of this many products of bytes


@dataclass
class GemmCall:
    """Gives accumulators * scale + bias, with an entry of each for every column."""

    kind: str
    x: ir.Value
    columns: int
    trailing_axes: int
    """How many axes of the result follow the one of the columns."""
    w: ir.Value
    kernel: Callable[..., Kernel]
    """Of the packed weights, and `epilogue`."""
    layout: tuple[Hashable, ...]
    """All that the packed weights depend on, besides `w`."""
    arrangements: Sequence[Arrange] = ()
    """One for each packed matrix: a transposed convolution has several, and weights that vary none."""
    weights: Callable[[Arrange], Weights] = field(init=False)
    is_depthwise: bool = False
    offset: Array | None = None
    detail: str = "float32"
    note: str = ""
    zero_point: Operand = None
    scale: Array | None = None
    bias: Array | None = None
    run_time_offset: ir.Value | None = None
    run_time_weights: tuple[Operand, Operand] = (None, None)
    """With their zero point. Such a call counts one column, so that it takes only single numbers."""

    def packed(self, analysis: Lowering, resources: Resources) -> list[PackedWeights]:
        if not self.arrangements:
            return []
        key = fingerprint(analysis, self.w), self.kind, self.detail, *self.layout
        return [
            resources.packed((*key, i), partial(self.weights, arrange))
            for i, arrange in enumerate(self.arrangements)
        ]


def _transposed_geometry(node: ir.Node, x: ir.Value, weights: ir.Value) -> GemmCall | None:
    shape, attrs = fixed_shape(weights) or (), attributes(node)
    groups, window = attrs["group"], window_of(node, shape[2:])
    if len(shape) < 3 or window is None or groups < 1 or shape[0] % groups:
        return None
    # Only the pads for an `output_shape` depend on the input's size.
    sizes = (sizes_of(x) or ())[2:] if attrs["output_shape"] else (2**20,) * (len(shape) - 2)
    if len(sizes) != len(shape) - 2 or not all(isinstance(n, int) for n in sizes):
        raise NoKernel("it has an output_shape, and the input's size is not fixed")
    names = ("auto_pad", "dilations", "output_padding", "output_shape", "pads", "strides")
    with error_context(node):
        slides = windows_behind(tuple(map(int, sizes)), shape[2:], **{name: attrs[name] for name in names})
    before, after = [s.before for s in slides], [max(s.after, 0) for s in slides]
    window, extra = window._replace(before=before, after=after, same=None), [max(-s.after, 0) for s in slides]
    try:
        phases, filters = phases_of(window, extra, groups), groups * shape[1]
    except Unsupported as reason:
        raise NoKernel(str(reason)) from None
    kernel = partial(
        transposed_convolution, phases=phases, window=window, output_padding=extra, filters=filters
    )
    layout = groups, repr(window), tuple(extra)
    call = GemmCall("transposed", x, filters, len(shape) - 2, weights, kernel, layout)
    call.arrangements, call.is_depthwise = [p.segments for p in phases], gemm.is_depthwise(shape, groups)
    return call


def geometry_of(node: ir.Node, x: ir.Value, weights: ir.Value) -> GemmCall | None:
    if node.op_type == "ConvTranspose":
        return _transposed_geometry(node, x, weights)
    shape, attrs = fixed_shape(weights) or (), attributes(node)
    if "Conv" not in node.op_type:
        if len(shape) != 2:
            return None
        transpose_b = bool(attrs.get("transB"))
        linear = partial(
            gemm.linear, only_matrix=node.op_type == "Gemm", transpose_a=bool(attrs.get("transA"))
        )
        call = GemmCall("linear", x, shape[not transpose_b], 0, weights, linear, (transpose_b,))
        call.arrangements = [lambda w: (w.T if transpose_b else w)[None, None]]
        return call
    groups, window = attrs.get("group", 1), window_of(node, shape[2:])
    if len(shape) < 3 or window is None or groups < 1 or shape[0] % groups:
        return None
    convolution = partial(gemm.convolution, window=window)
    call = GemmCall(
        "convolution", x, shape[0], len(shape) - 2, weights, convolution, (groups, window.dilations)
    )
    call.is_depthwise = gemm.is_depthwise(shape, groups) and math.prod(shape[2:]) <= MOST_DEPTHWISE_TAPS
    dense = partial(gemm.segments, groups=groups, window=window)
    call.arrangements = [gemm.depthwise_segments if call.is_depthwise else dense]
    return call


def by_column(
    analysis: Analysis, value: ir.Value | None, columns: int, trailing_axes: int = 0
) -> Array | None:
    """A constant that, when broadcast, varies only along the axis of the columns."""
    shape = fixed_shape(value)
    if value is None or shape is None or not analysis.is_constant(value):
        return None
    if math.prod(shape) > 1 and (math.prod(shape) != columns or shape[-trailing_axes - 1 :][0] != columns):
        return None
    if math.prod(shape) > 1 and len(shape) <= trailing_axes:
        return None
    return np.broadcast_to(analysis.array(value).reshape(-1), columns)
