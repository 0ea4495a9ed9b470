"""Rows times the matrices that each has chosen from a stack: the GEMM of a mixture of experts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import E2M1, E4M3, E8M0, FLOAT32, DType, onnx_type
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import new_symbol, sizes_of
from sonnx_q.ops.composing import ints, size_of
from sonnx_q.ops.registry import INTERNAL, attributes, expansion
from sonnx_q.ops.sizes import reshaped, shape_from, sliced

_FLOAT, _INT64 = int(ir.DataType.FLOAT), int(ir.DataType.INT64)


@expansion("GroupedMatMul", domain=INTERNAL)
def grouped_matmul(
    g: Builder,
    x: Value,
    experts: Value,
    bias: Value | None,
    shares: Value | None,
    weights: Value,
    scales: Value | None = None,
    zero_points: Value | None = None,
    global_scales: Value | None = None,
    *,
    K: int,
    N: int,
    outputs: Sequence[int],
    bits: int = 0,
    block: Sequence[int] = (1, 1),
    e2m1: int = 0,
    packed_along_n: int = 0,
) -> Value:
    """y[t, j] = x[t, j] W[e]' + bias[e] in float32, with e = experts[t, j]. Only those W are dequantized.

    - x is [tokens, k, K], or [tokens, 1, K] for all of a token's experts.
    - With `shares`, the result is the sum over j of shares[t, j] y[t, j].
    - `weights` is [experts, N, K] floats. With `bits`, each row is a stream of unsigned or `e2m1` codes.
      With `packed_along_n`, its rows are the columns of W.
    - `scales` is [experts, blocks, blocks], for blocks of `block` elements along N and K.
    - `zero_points` are streams too: one for each row of blocks or, at rank 2, one for each expert.
      The default is the middle code.
    - `outputs` is the start, end and step of the rows of W that are used.
    """
    count, shape = len(range(*outputs)), g("Shape", experts)
    blocks = [-(-size // each) for size, each in zip((N, K), block, strict=True)]
    choices, has_one_zero_stream = g("Reshape", experts, ints(-1)), len(sizes_of(zero_points) or ()) == 2
    rows = reshaped(g, g("Expand", x, shape_from(g, shape, 1)), size_of(g, choices, 0), K)

    def matrix(g: Builder, expert: Value) -> Value:
        def looked_up(codes: Value, dtype: DType) -> Value:
            values = np.arange(2 ** onnx_type(dtype).bitwidth, dtype=np.uint8).view(dtype).astype(FLOAT32)
            return g("Gather", values, g("Cast", codes, to=_INT64))

        def floats(stack: Value, codes: int = 0) -> Value:
            if dtype_of(stack) in (E4M3, E8M0):  # which Gather does not take
                octets = g("Gather", g("BitCast", stack, to=int(ir.DataType.UINT8)), expert)
                return looked_up(octets, np.dtype(dtype_of(stack)))
            own = g("Gather", stack, expert)
            return g("Cast", g("Unpack", own, np.int64(codes), bits=bits) if codes else own, to=_FLOAT)

        def spread(by_block: Value) -> Value:
            by_row = g("Gather", g("Reshape", by_block, ints(*blocks)), np.arange(N) // block[0])
            return g("Gather", by_row, np.arange(K) // block[1], axis=1)

        w = floats(weights, bits and (N if packed_along_n else K))
        w = g("Transpose", w) if packed_along_n else w
        if e2m1:
            w = looked_up(w, E2M1)
        elif zero_points is not None:
            w = g("Sub", w, spread(floats(zero_points, N if has_one_zero_stream else blocks[1])))
        elif bits:
            w = g("Sub", w, np.float32(2 ** (bits - 1)))
        factor = scales and spread(floats(scales))
        if global_scales is not None:
            factor = floats(global_scales) if factor is None else g("Mul", factor, floats(global_scales))
        return sliced(g, w if factor is None else g("Mul", w, factor), 0, *outputs)

    def step(g: Builder, y: Value, expert: Value) -> list[Value]:
        places = g("Transpose", g("NonZero", g("Equal", choices, expert)))
        products = g("MatMul", g("GatherND", rows, places), g("Transpose", matrix(g, expert)))
        return [g("ScatterND", y, places, products)]

    empty = g("ConstantOfShape", shape_from(g, size_of(g, choices, 0), count))
    y = g("Scan", empty, g("Unique", choices), body=g.subgraph(2, step), num_scan_inputs=1)
    y = reshaped(g, y, shape, count)
    if bias is not None:
        y = g("Add", y, g("Gather", bias, experts))
    if shares is None:
        return y
    return g("ReduceSum", g("Mul", y, g("Unsqueeze", shares, ints(2))), ints(1), keepdims=0)


@grouped_matmul.types
def _(*inputs: DType | None, **options: Any) -> list[DType | None]:
    return [FLOAT32]


@grouped_matmul.shapes
def _(node: ir.Node) -> None:
    _, experts, _, shares = operands(node, 4)
    leading = sizes_of(experts) or (new_symbol(), new_symbol())
    node.outputs[0].shape = ir.Shape(
        [*leading[: 1 if shares else 2], len(range(*attributes(node)["outputs"]))]
    )
