"""A product of one-hot rows and a table is a lookup. TensorFlow and JAX write embeddings so."""

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32
from sonnx_q.graph.builder import Builder
from sonnx_q.graph.nodes import both_ways, dtype_of, operands
from sonnx_q.graph.shapes import fixed_shape, is_last_axis, sizes_of
from sonnx_q.ops.composing import ints
from sonnx_q.ops.registry import attributes
from sonnx_q.passes.constants import Constants

_INDICES = (ir.DataType.INT32, ir.DataType.INT64)


def as_lookup(g: Builder, constants: Constants, node: ir.Node) -> ir.Value | None:
    """For a MatMul. An index that turns nothing on gets a row of zeros."""
    hot, table = operands(node, 2)
    source = hot.producer()
    if source is None or source.domain or source.op_type not in ("OneHot", "Cast"):
        return None
    if table.const_value is None or dtype_of(table) != FLOAT32 or len(shape := fixed_shape(table) or ()) != 2:
        return None
    is_one_hot = source.op_type == "OneHot"
    indices = (_of_one_hot if is_one_hot else _of_comparison)(constants, source, shape[0])
    if indices is None or not np.isfinite(constants.array(table)).all():  # 0 x infinity is NaN
        return None
    zero, depth = (np.array(n, dtype_of(indices)) for n in (0, shape[0]))
    if is_one_hot:
        indices = g("Where", g("Less", indices, zero), g("Add", indices, depth), indices)
    else:
        indices = g("Squeeze", indices, ints(-1))
    rows = g("Where", g("Less", indices, zero), depth, g("Min", indices, depth))
    return g("Gather", g("Pad", table, ints(0, 0, 1, 0)), rows)


def _of_one_hot(constants: Constants, node: ir.Node, depth: int) -> ir.Value | None:
    indices, given, values = operands(node, 3)
    fits = (
        indices.dtype in _INDICES
        and constants.scalar(given) == depth
        and constants.integers(values) == [0, 1]
        and is_last_axis(attributes(node)["axis"], node.outputs[0])
    )
    return indices if fits else None


def _of_comparison(constants: Constants, cast: ir.Node, depth: int) -> ir.Value | None:
    """Indices [..., 1], if the Cast is of their comparison with 0, 1, 2 and so on."""
    equal = operands(cast, 1)[0].producer()
    if equal is None or (equal.domain, equal.op_type) != ("", "Equal"):
        return None
    for indices, classes in both_ways(equal):
        own, other = sizes_of(indices) or (), sizes_of(classes) or ()
        fits = (
            indices.dtype in _INDICES
            and own[-1:] == (1,)
            and other[-1:] == (depth,)
            and len(other) <= len(own)
        )
        if (
            fits
            and constants.is_constant(classes)
            and np.array_equal(constants.array(classes).ravel(), np.arange(depth))
        ):
            return indices
    return None
