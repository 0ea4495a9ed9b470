"""Say some operators in terms of others that have native steps. Results stay as they were."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.rules.bnb4 import bnb4_source
from sonnx_q.compiler.rules.narrow import blocks_along_n, stays_packed
from sonnx_q.compiler.rules.quantized import QuantParams, dequantized, quantized
from sonnx_q.compiler.rules.tied import TIED_TO, mark_tied_tables
from sonnx_q.compiler.rules.types import BYTES, NIBBLES
from sonnx_q.compiler.rules.weights import dequantization_of
from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import FLOAT32, FLOATS, HALVES
from sonnx_q.graph.builder import Builder
from sonnx_q.graph.nodes import describe, dtype_of, error_context, nodes_of, operands
from sonnx_q.graph.quantized import QuantizedTensor
from sonnx_q.graph.shapes import rank_of, sizes_of, surely_covers
from sonnx_q.ops.composing import cast_like, ints, known_size, or_one, size_of
from sonnx_q.ops.registry import INTERNAL, attributes
from sonnx_q.passes.analysis import Analysis
from sonnx_q.passes.constants import NOT_FOLDED
from sonnx_q.passes.normalize import normalize_node
from sonnx_q.passes.simplify import remove_dead_nodes

_FLOAT = int(ir.DataType.FLOAT)


def _wide(g: Builder, x: ir.Value) -> ir.Value:
    return x if dtype_of(x) == FLOAT32 else g("Cast", x, to=_FLOAT)


def _by_channel(g: Builder, x: ir.Value, rank: int) -> ir.Value:
    return g("Reshape", x, np.array([-1] + [1] * (rank - 2)))


def _per_channel(node: ir.Node, analysis: Analysis) -> int:
    """The rank of a float input whose other operands are constants with an entry for each channel, or 0."""
    sizes = sizes_of(node.inputs[0]) or ()
    fits = len(sizes) >= 2 and all(
        analysis.is_constant(p) and sizes_of(p) == sizes[1:2] for p in node.inputs[1:]
    )
    return len(sizes) if fits and dtype_of(node.inputs[0]) in FLOATS else 0


def _batch_normalization(g: Builder, analysis: Analysis, node: ir.Node) -> ir.Value | None:
    if not (rank := _per_channel(node, analysis)) or attributes(node)["training_mode"]:
        return None
    x, *parameters = operands(node, 5)
    scale, bias, mean, variance = (_wide(g, p) for p in parameters)
    gain = g("Div", scale, g("Sqrt", g("Add", variance, np.float32(attributes(node)["epsilon"]))))
    # The mean is not folded into the bias, which would cancel badly where it is large.
    centred = g("Sub", _wide(g, x), _by_channel(g, mean, rank))
    return cast_like(
        g, g("Add", g("Mul", centred, _by_channel(g, gain, rank)), _by_channel(g, bias, rank)), x
    )


def _group_normalization(g: Builder, analysis: Analysis, node: ir.Node) -> ir.Value | None:
    """InstanceNormalization too, where each channel is a group."""
    if (rank := _per_channel(node, analysis)) < 3:
        return None
    (x, scale, bias), attrs = operands(node, 3), attributes(node)
    rows, channels, groups = _wide(g, x), known_size(x, 1) or 0, attrs.get("num_groups")
    if groups is not None:
        if groups < 1 or not channels or channels % groups or attrs["stash_type"] != _FLOAT:
            return None
        planes = g("Shape", x, start=2)
        shape = g("Concat", size_of(g, x, 0), ints(groups, channels // groups), planes, axis=0)
        rows = g("Reshape", rows, shape, allowzero=1)
    unit = g("LayerNormalization", rows, np.ones(1, FLOAT32), axis=2, epsilon=attrs["epsilon"])
    if groups is not None:
        unit = g("Reshape", unit, g("Shape", x), allowzero=1)
    gain, shift = (_by_channel(g, _wide(g, p), rank) for p in (scale, bias))
    return cast_like(g, g("Add", g("Mul", unit, gain), shift), x)


def _lp_normalization(g: Builder, analysis: Analysis, node: ir.Node) -> ir.Value | None:
    x, attrs = operands(node, 1)[0], attributes(node)
    if dtype_of(x) not in FLOATS or attrs["p"] not in (1, 2) or not rank_of(x):
        return None
    wide = _wide(g, x)
    total = g("ReduceSum", g("Mul", wide, wide) if attrs["p"] == 2 else g("Abs", wide), ints(attrs["axis"]))
    return cast_like(g, g("Div", wide, or_one(g, g("Sqrt", total) if attrs["p"] == 2 else total)), x)


def _gemm(g: Builder, analysis: Analysis, node: ir.Node) -> ir.Value | None:
    """Only a Gemm of constant weights and a constant bias is a step of its own."""
    a, b, c = operands(node, 3)
    attrs = attributes(node)
    plain_bias = c is None or (analysis.is_constant(c) and (sizes_of(c) or (1,))[:-1] in ((), (1,)))
    packed = analysis.is_constant(b) and not _stays_unfolded(b)
    packed = packed and not blocks_along_n(analysis, b, bool(attrs["transB"]))
    if (packed and plain_bias) or dtype_of(a) not in FLOATS or (rank_of(a), rank_of(b)) != (2, 2):
        return None
    left, right = (g("Transpose", x) if attrs[flag] else x for x, flag in ((a, "transA"), (b, "transB")))
    y = g("MatMul", _wide(g, left), _wide(g, right))
    if attrs["alpha"] != 1:
        y = g("Mul", y, np.float32(attrs["alpha"]))
    if c is not None and attrs["beta"] != 0:
        bias = _wide(g, c) if attrs["beta"] == 1 else g("Mul", _wide(g, c), np.float32(attrs["beta"]))
        total = g("Add", y, bias)
        # Add would let the bias enlarge the product, which Gemm forbids and this Reshape refuses.
        y = total if surely_covers(y, c) else g("Reshape", total, g("Shape", y), allowzero=1)
    return cast_like(g, y, a)


def _gather(g: Builder, analysis: Analysis, node: ir.Node) -> ir.Value | None:
    """Look rows up in a quantized table first, so that only they are dequantized."""
    table, indices = operands(node, 2)
    source = QuantizedTensor.from_graph(table)
    if (
        source is None
        or rank_of(table) != 2
        or attributes(node)["axis"] != 0
        or not analysis.is_constant(table)
        or TIED_TO in node.meta
    ):
        return None
    if source.scale_indices() is None:
        return None
    codes, *parameters = operands(source.node, 3)
    attrs, width = attributes(source.node), (sizes_of(table) or ())[1]
    block, along_rows = attrs["block_size"], attrs["axis"] in (0, -2)
    if analysis.scalar(parameters[0]) is None and (block or along_rows):
        if block and along_rows:
            return None
        if along_rows:
            block, parameters = width, [p and g("Unsqueeze", p, np.array([1])) for p in parameters]
        parameters = [p and g("Gather", p, indices, domain=node.domain) for p in parameters]
    elif node.domain:  # its rows of zeros need scales of zero
        return None
    else:
        block = 0
    rows = g("Gather", codes, indices, domain=node.domain)
    return g(
        "DequantizeLinear", rows, *parameters, axis=-1, block_size=block, output_dtype=attrs["output_dtype"]
    )


def _constant_of_shape(g: Builder, analysis: Analysis, node: ir.Node) -> ir.Value | None:
    value = attributes(node)["value"]
    if value is not None and value.size != 1:
        return None
    return g("Expand", np.float32(0) if value is None else value.reshape(()), node.inputs[0])


def _cast(g: Builder, analysis: Analysis, node: ir.Node) -> ir.Value | None:
    x, y = operands(node, 1)[0], node.outputs[0]
    if x.dtype == ir.DataType.INT64 and dtype_of(y) in HALVES:
        return cast_like(g, _wide(g, x), y)
    return None


def _global_average(g: Builder, analysis: Analysis, node: ir.Node) -> ir.Value | None:
    """Sums of this few bytes are exact in float32."""
    x, x_scale, x_zero, y_scale, y_zero = operands(node, 5)
    sizes, last = sizes_of(x) or (), attributes(node)["channels_last"]
    axes = np.arange(2, len(sizes)) - bool(last)
    fixed = axes.size and all(isinstance(sizes[axis], int) for axis in axes)
    count = math.prod(int(sizes[axis]) for axis in axes) if fixed else 0
    if not 0 < count <= 2**16 or dtype_of(x) not in BYTES or not x.dtype == x_zero.dtype == y_zero.dtype:
        return None
    if any(analysis.scalar(p) is None for p in (x_scale, x_zero, y_scale, y_zero)):
        return None
    if not dtype_of(x_scale) == dtype_of(y_scale) == FLOAT32:
        return None
    sums = g("ReduceSum", g("DequantizeLinear", x, np.float32(1), x_zero), axes)
    factor = analysis.array(x_scale).reshape(()) / (analysis.array(y_scale).reshape(()) * np.float32(count))
    return g("QuantizeLinear", g("Mul", sums, factor), np.float32(1), y_zero)


def _like(g: Builder, node: ir.Node, *inputs: ir.Value) -> ir.Value:
    """The node again, on other inputs and under its own name."""
    y = g(node.op_type, *inputs, **attributes(node))
    if made := y.producer():
        made.meta["origin"] = describe(node)
    return y


def _quantized_early(g: Builder, analysis: Analysis, x: ir.Value, params: QuantParams) -> ir.Value:
    """Quantizing keeps the order of values, so it can come before a Concat or a MaxPool."""
    if concat := analysis.producer(x, "Concat", readers=1):
        parts = operands(concat, len(concat.inputs))
        return _like(g, concat, *(_quantized_early(g, analysis, part, params) for part in parts))
    if pooled := _pooled_bytes(analysis, x):
        node, (codes, own) = pooled
        codes = _like(g, node, codes)
        x = g("DequantizeLinear", codes, own.scale, np.array(own.zero, own.dtype))
    if (found := dequantized(analysis, x)) and found[1] == params:
        return found[0]
    return g("QuantizeLinear", x, params.scale, np.array(params.zero, params.dtype))


def _pooled_bytes(analysis: Analysis, x: ir.Value) -> tuple[ir.Node, tuple[ir.Value, QuantParams]] | None:
    node = analysis.producer(x, "MaxPool", readers=1)
    found = dequantized(analysis, node.inputs[0]) if node and len(node.outputs) == 1 else None
    return (node, found) if node and found else None


def _quantize(g: Builder, analysis: Analysis, node: ir.Node) -> ir.Value | None:
    found = quantized(analysis, node.outputs[0])
    if found and (analysis.producer(found[0], "Concat", readers=1) or _pooled_bytes(analysis, found[0])):
        return _quantized_early(g, analysis, *found)
    return None


def _qlinear_product(g: Builder, analysis: Analysis, node: ir.Node) -> ir.Value | None:
    """No step takes scales that vary, and only one with constant weights takes them by column."""
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = operands(node, 9)
    shape, is_convolution = sizes_of(w) or (), node.op_type == "QLinearConv"
    is_packed = analysis.is_constant(w) and (is_convolution or len(shape) == 2)
    are_constant = all(map(analysis.is_constant, (x_scale, x_zero, w_scale, y_scale, y_zero)))
    if are_constant and (is_packed or analysis.scalar(w_scale) is not None):
        return None
    single, columns = {(), (1,)}, shape[:1] if is_convolution else shape[-1:]
    if (
        not {sizes_of(p) for p in (x_scale, y_scale, y_zero)} <= single
        or sizes_of(w_scale) not in {*single, columns}
        or (bias is not None and sizes_of(bias) != columns)
        or {dtype_of(p) for p in (x_scale, w_scale, y_scale)} != {FLOAT32}
        or not {dtype_of(p) for p in (x, w, y_zero)} <= BYTES
        or min(len(shape), rank_of(x) or 0) < 2
    ):
        return None
    multiplier = g("Div", g("Mul", x_scale, w_scale), y_scale)
    if is_convolution:
        sums, rank = g("ConvInteger", x, w, x_zero, w_zero, **attributes(node)), len(shape)
        sums = sums if bias is None else g("Add", sums, _by_channel(g, bias, rank))
        multiplier = _by_channel(g, multiplier, rank)
    else:
        sums = g("MatMulInteger", x, w, x_zero, w_zero)
    return g("QuantizeLinear", g("Mul", _wide(g, sums), multiplier), np.float32(1), y_zero)


_REWRITES: dict[tuple[str, str], Callable[[Builder, Analysis, ir.Node], ir.Value | None]] = {
    ("", "BatchNormalization"): _batch_normalization,
    ("", "Cast"): _cast,
    ("", "ConstantOfShape"): _constant_of_shape,
    ("", "Gather"): _gather,
    ("", "Gemm"): _gemm,
    ("", "GroupNormalization"): _group_normalization,
    ("", "InstanceNormalization"): _group_normalization,
    ("", "LpNormalization"): _lp_normalization,
    ("", "QLinearConv"): _qlinear_product,
    ("", "QLinearMatMul"): _qlinear_product,
    ("", "QuantizeLinear"): _quantize,
    (INTERNAL, "Gather"): _gather,
    ("com.microsoft", "QLinearGlobalAveragePool"): _global_average,
}


def _stays_unfolded(weight: ir.Value) -> bool:
    found = dequantization_of(weight)
    return found is not None and NOT_FOLDED in found.node.meta


def _keep_narrow(analysis: Analysis, node: ir.Node) -> None:
    """4-bit weights that no kernel reads as they are get decoded in each run, and so are never held wide."""
    transposed = bool(attributes(node).get("transB"))
    for position, weight in enumerate(operands(node, 2)):
        if position == 1 and stays_packed(analysis, weight, transposed):
            continue
        found = dequantization_of(weight) if analysis.is_constant(weight) else None
        if found and dtype_of(found.codes) in NIBBLES and not analysis.is_constant(node.outputs[0]):
            found.node.meta[NOT_FOLDED] = True
        elif source := bnb4_source(analysis, weight):
            source.meta[NOT_FOLDED] = True


def _normalize(node: ir.Node) -> Sequence[ir.Value]:
    """ONNX has no Gather of the narrowest types, but the kernels do."""
    if node.op_type != "Gather":
        return normalize_node(node)
    (table, indices), rows = operands(node, 2), node.outputs[0]
    rows.type = table.type
    if indices.shape is not None:
        rows.shape = ir.Shape([*indices.shape, *table.shape[1:]])
    return node.outputs


def rewrite(graph: ir.Graph) -> None:
    """In place, subgraphs too."""
    nodes, before = nodes_of(graph), Analysis(graph)
    for node in nodes:
        if not node.domain and node.op_type in ("MatMul", "Gemm"):
            with error_context(node, InvalidModelError):
                _keep_narrow(before, node)
    mark_tied_tables(graph, nodes)
    for node in nodes:
        rule = _REWRITES.get((node.domain, node.op_type))
        if rule is None or len(node.outputs) != 1 or before.is_constant(node.outputs[0]):
            continue
        builder = Builder(node, _normalize)
        with error_context(node, InvalidModelError):
            if (result := rule(builder, before, node)) is not None:
                result.shape = node.outputs[0].shape or result.shape  # later nodes share its symbols
                builder.replace_with([result])
    remove_dead_nodes(graph)
