"""Small sound models that reach the fused steps, each with a feed."""

import ml_dtypes
import numpy as np

from tests import networks
from tests.ops.cases import ints, normal
from tests.runtime.plans import graph
from tests.texts import parsed


def codes(dtype, *shape):
    return np.random.default_rng(0).integers(0, 8, shape).astype(dtype)


def scales(*shape):
    return np.asarray(2.0 ** np.random.default_rng(0).integers(-3, 0, shape), np.float32)


WEIGHTS = {
    "s": scales(),
    "z": np.uint8(3),
    "filters": codes(np.int8, 4, 2, 3, 3),
    "by_filter": scales(4),
    "zeros": np.zeros(4, np.int8),
    "offsets": codes(np.int32, 4),
    "bias": normal(4),
    "bytes": codes(np.int8, 32, 4),
    "nibbles": codes(ml_dtypes.int4, 32, 4),
    "fp4": codes(ml_dtypes.float4_e2m1fn, 32, 4),
    "by_block": scales(2, 4),
    "fp8": scales(2, 4).astype(ml_dtypes.float8_e4m3fn),
    "by_row": scales(32),
    "row_zeros": codes(np.int8, 32),
    "two": np.float32(2),
    "one": ints(1),
    "last": ints(-1),
    "sizes": ints(0, -1, 2),
    "pads": ints(0, 1, 0, 0, 0, 2),
}
INPUTS = {
    "image": normal(1, 2, 5, 6),
    "rows": normal(3, 32),
    "query": normal(1, 2, 3, 8),
    "keys": normal(1, 2, 5, 8),
    "mask": normal(1, 1, 3, 5),
    "ids": ints(3, -1),
}
TEXTS = [
    """a = QuantizeLinear(image, s, z); b = DequantizeLinear(a, s, z)
    w = DequantizeLinear <axis = 0> (filters, by_filter, zeros); c = Conv <pads = [1, 1, 1, 1]> (b, w, bias)
    d = Relu(c); e = QuantizeLinear(d, s, z); f = DequantizeLinear(e, s, z)
    g = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (f); y = QuantizeLinear(g, s, z)""",
    """a = QuantizeLinear(image, s, z)
    b = QLinearConv <strides = [2, 1]> (a, s, z, filters, by_filter, zeros, s, z, offsets)
    y = com.microsoft.QLinearGlobalAveragePool <channels_last = 0> (b, s, z, s, z)""",
    """a, b, c = DynamicQuantizeLinear(rows); d = MatMulInteger(a, bytes, c, zeros); e = Cast <to = 1> (d)
    f = Mul(b, by_filter); g = Mul(e, f); y = Add(g, bias)""",
    "w = DequantizeLinear <axis = 0, block_size = 16> (nibbles, by_block); y = Gemm(rows, w, bias)",
    """a = DequantizeLinear(fp8, s); w = DequantizeLinear <axis = 0, block_size = 16> (fp4, a)
    b = MatMul(rows, w); y = PRelu(b, bias)""",
    "w = DequantizeLinear <axis = 0> (bytes, by_row, row_zeros); y = Gather(w, ids)",
    """a = Transpose <perm = [0, 1, 3, 2]> (keys); b = MatMul(query, a); c = Mul(b, s); d = Add(c, mask)
    e = Softmax <axis = -1> (d); y = MatMul(e, keys)""",
    "y = Attention <is_causal = 1> (query, keys, keys)",
    """a = Pow(rows, two); b = ReduceMean(a, last); c = Add(b, s); d = Sqrt(c); e = Div(rows, d)
    f = Mul(e, by_row); y = Max(f, s)""",
    """a = Reshape(rows, sizes); b = Pad(a, pads); c, d = Split <axis = 2, num_outputs = 2> (b)
    e = Concat <axis = 0> (d, c); f = Slice(e, one, last); y = Transpose <perm = [2, 0, 1]> (f)""",
]
NESTED = """g(float[1, 1, 2, 2] x, bool c) => (float[1, 4] y)
<float[4] s = {1, 1, 2, 1}, int64[2] to = {1, -1}> {
    a = Resize<mode = "linear">(x, "", s)
    b = local.f<slope = 0.5>(a)
    d = If(c) <then_branch = t() => (float[1, 1, 4, 2] p) { p = com.microsoft.QuickGelu(b) },
               else_branch = e() => (float[1, 1, 4, 2] q) { q = MeanVarianceNormalization(b) }>
    y = Reshape(d, to)
}
<domain: "local", opset_import: ["": 21]> f<slope>(p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }"""


def seed_of(text):
    words = set(text.translate(str.maketrans("(),", "   ")).split())
    feed, weights = ({name: x for name, x in known.items() if name in words} for known in (INPUTS, WEIGHTS))
    return graph(text.replace(";", "\n"), feed, weights), feed


SEEDS = [
    *map(seed_of, TEXTS),
    (networks.resnet(), {"x": normal(1, 3, 12, 12)}),
    (networks.transformer_block(8), {"x": normal(1, 3, 8)}),
    (parsed(NESTED, local=1, com_microsoft=1), {"x": normal(1, 1, 2, 2), "c": np.array(True)}),
]
