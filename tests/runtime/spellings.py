"""A transformer layer of 4 heads of 8 channels, as each common exporter would write it."""

import numpy as np
from onnx import helper, numpy_helper

from tests.ops.cases import codes, normal
from tests.support import model_of

MS = "com.microsoft"
END, LOWEST = 2**63 - 1, float(np.finfo(np.float32).min)
HEADS = [0, 2, 1, 3]


class Writer:
    """`g.Add(x, 1.0)` adds a node. Numbers and lists become Constant nodes, and arrays initializers."""

    def __init__(self, opset):
        self.opset, self.nodes, self.weights = opset, [], {}

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, domain="", **attributes):
            names = [self._name_of(x) for x in inputs]
            results = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(op_type, names, results, domain=domain, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def _name_of(self, x):
        if x is None or isinstance(x, str):
            return x or ""
        if isinstance(x, np.ndarray):
            self.weights[name := f"w{len(self.weights)}"] = x
            return name
        array = np.array(x, np.float32 if isinstance(x, float) else np.int64)
        return self.Constant(value=numpy_helper.from_array(array))

    def weight(self, *shape):
        return normal(*shape, seed=len(self.weights)) * np.float32(0.3)

    def linear(self, x, width=32):
        return self.Add(self.weight(width), self.MatMul(x, self.weight(32, width)))

    def model(self, feed, *outputs):
        """Only the last size of a float input, and the heads of a cache, are declared."""
        model = model_of(self.nodes, feed, outputs, self.weights, self.opset)
        for value, x in zip(model.graph.input, feed.values(), strict=True):
            is_cache = value.name.startswith("past")
            for axis in (0, 2) if is_cache else range(x.ndim - (x.dtype.kind == "f" and x.ndim < 4)):
                value.type.tensor_type.shape.dim[axis].Clear()
        return model, feed


def _tokens(past=0):
    mask = np.ones((2, past + 5), np.int64)
    mask[1, -2:] = 0
    return {"ids": codes(np.uint8, 2, 5).astype(np.int64) % 20, "mask": mask}


def _past(batch, heads):
    return {"past_key": normal(batch, heads, 3, 8), "past_value": normal(batch, heads, 3, 8, seed=1)}


def _size(g, x, axis):
    return g.Gather(g.Shape(x), axis, axis=0)


def _sizes(g, *entries):
    return g.Concat(*(g.Unsqueeze(n, [0]) for n in entries), axis=0)


def _expand_as_torchscript(g, x, *entries):
    shape = g.Reshape(_sizes(g, *entries), [-1])
    ones = g.ConstantOfShape(g.Shape(shape), value=numpy_helper.from_array(np.int64([1])))
    return g.Expand(x, g.Where(g.Equal(shape, g.Mul(ones, -1)), ones, shape))


def _layer_norm(g, x):
    centred = g.Sub(x, g.ReduceMean(x, axes=[-1]))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), axes=[-1]), 1e-5))
    return g.Add(g.Mul(g.Div(centred, deviation), g.weight(32)), g.weight(32))


def _erf_gelu(g, x):
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5)


def torchscript():
    """A decoder with a cache. Every size is read from a Shape, and every constant is a node."""
    g = Writer(14)
    x = g.Gather(g.weight(20, 32), "ids")
    batch, tokens, past = _size(g, x, 0), _size(g, x, 1), _size(g, "past_key", 2)
    total = g.Add(past, tokens)
    places = g.Range(past, total, 1)
    angles = g.Mul(g.Cast(g.Unsqueeze(places, [0, 1, 3]), to=1), g.weight(4))
    angles = g.Concat(angles, angles, axis=-1)
    causal = g.LessOrEqual(g.Range(0, total, 1), g.Unsqueeze(places, [1]))
    keep = g.And(causal, g.Cast(g.Unsqueeze("mask", [1, 2]), to=9))
    mask = g.Where(_expand_as_torchscript(g, keep, batch, -1, tokens, total), 0.0, LOWEST)
    inverse = g.Div(1.0, g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), axes=[-1]), 1e-6)))
    h = g.Mul(g.weight(32), g.Cast(g.Mul(g.Cast(x, to=1), inverse), to=1))

    def heads(count):
        y = g.MatMul(h, g.weight(32, 8 * count))
        return g.Transpose(g.Reshape(y, _sizes(g, _size(g, h, 0), _size(g, h, 1), -1, 8)), perm=HEADS)

    def rotated(y):
        half = g.Unsqueeze(g.Cast(g.Div(_size(g, y, 3), 2), to=7), [0])
        swapped = g.Concat(g.Neg(g.Slice(y, half, [END], [3], [1])), g.Slice(y, [0], half, [3], [1]), axis=-1)
        return g.Add(g.Mul(y, g.Cos(angles)), g.Mul(swapped, g.Sin(angles)))

    def repeated(y):
        b, count, length, size = (_size(g, y, axis) for axis in range(4))
        wide = _expand_as_torchscript(g, g.Unsqueeze(y, [2]), b, count, 2, length, size)
        return g.Reshape(wide, _sizes(g, b, g.Mul(count, 2), length, size))

    q = rotated(heads(4))
    k, v = g.Concat("past_key", rotated(heads(2)), axis=-2), g.Concat("past_value", heads(2), axis=-2)
    root = g.Sqrt(g.Div(1.0, g.Sqrt(g.Cast(g.Slice(g.Shape(q), [-1], [END]), to=1))))
    scores = g.MatMul(g.Mul(q, root), g.Mul(g.Transpose(repeated(k), perm=[0, 1, 3, 2]), root))
    p = g.Softmax(g.Add(scores, mask), axis=-1)
    y = g.Transpose(g.MatMul(g.Where(g.IsNaN(p), 0.0, p), repeated(v)), perm=HEADS)
    x = g.Add(x, g.MatMul(g.Reshape(y, _sizes(g, batch, tokens, -1)), g.weight(32, 32)))
    gate = g.MatMul(x, g.weight(32, 48))
    y = g.Mul(g.Mul(gate, g.Sigmoid(gate)), g.MatMul(x, g.weight(32, 48)))
    return g.model(_tokens(3) | _past(2, 2), y, k, v)


def dynamo():
    """An encoder. The keys are transposed between two Reshapes, and the mask is looked up."""
    g = Writer(20)
    batch, tokens = g.Shape("ids", end=1), g.Shape("ids", start=1)
    x = g.LayerNormalization(g.Gather(g.weight(20, 32), "ids"), g.weight(32), g.weight(32))
    grid = g.Concat(batch, [1], [1], tokens, axis=0)
    rows, columns = (
        g.Unsqueeze(g.Expand(g.Unsqueeze(g.Range(0, g.Squeeze(n), 1), axes), grid), [-1])
        for n, axes in ((batch, [1, 2, 3]), (tokens, [0, 1, 2]))
    )
    keep = g.GatherND(g.Cast("mask", to=9), g.Concat(rows, columns, axis=-1))
    shape = g.Concat(batch, tokens, [-1], [8], axis=0)
    q, k, v = (g.Transpose(g.Reshape(g.linear(x), shape, allowzero=1), perm=HEADS) for _ in range(3))
    front, length, size = (g.Slice(g.Shape(k), [a], [b]) for a, b in ((-END, -2), (-2, -1), (-1, END)))
    flat = g.Transpose(g.Reshape(k, g.Concat([-1], length, size, axis=0)), perm=[0, 2, 1])
    turned = g.Reshape(flat, g.Concat(front, size, length, axis=0))
    p = g.Softmax(g.Add(g.MatMul(g.Mul(q, 0.6), g.Mul(turned, 0.6)), g.Where(keep, 0.0, LOWEST)))
    y = g.Transpose(g.MatMul(g.Where(g.IsNaN(p), 0.0, p), v), perm=HEADS)
    y = g.Add(g.linear(g.Reshape(y, g.Concat(batch, tokens, [-1], axis=0), allowzero=1)), x)
    return g.model(_tokens(), g.Gelu(g.linear(y, 48)))


def optimum():
    """A merged decoder: an If chooses the layer with or without a cache. Batch and heads share an axis."""
    g = Writer(14)
    x = g.Gather(g.weight(20, 32), "ids")
    mask = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze("mask", [1, 2]), to=1)), LOWEST)

    def branch(with_past):
        first, h = len(g.nodes), _layer_norm(g, x)
        batch, tokens = _size(g, h, 0), _size(g, h, 1)
        matrices = g.Mul(batch, 4)

        def heads(y, past=None):
            y = g.Transpose(g.Reshape(y, _sizes(g, batch, -1, 4, 8)), perm=HEADS)
            return g.Reshape(
                g.Concat(past, y, axis=2) if past and with_past else y, _sizes(g, matrices, -1, 8)
            )

        q = heads(g.Mul(g.linear(h), 0.35))
        k, v = heads(g.linear(h), "past_key"), heads(g.linear(h), "past_value")
        keys, scores = _size(g, k, 1), g.MatMul(q, g.Transpose(k, perm=[0, 2, 1]))
        masked = g.Add(g.Reshape(scores, _sizes(g, batch, 4, tokens, keys)), mask)
        y = g.MatMul(g.Softmax(g.Reshape(masked, _sizes(g, matrices, tokens, keys)), axis=-1), v)
        y = g.Transpose(g.Reshape(y, _sizes(g, batch, 4, tokens, 8)), perm=HEADS)
        y = _erf_gelu(g, g.linear(g.Add(x, g.linear(g.Reshape(y, _sizes(g, batch, tokens, 32))))))
        return first, helper.make_tensor_value_info(y, 1, None)

    (first, a), (second, b) = branch(True), branch(False)
    with_past = helper.make_graph(g.nodes[first:second], "with past", [], [a])
    without = helper.make_graph(g.nodes[second:], "without", [], [b])
    g.nodes[first:] = [
        helper.make_node("If", ["use_cache"], ["y"], then_branch=with_past, else_branch=without)
    ]
    return g.model(_tokens(3) | _past(2, 4) | {"use_cache": np.array([True])}, "y")


def genai():
    """4-bit weights, and ONNX Runtime's operators for all that is not a product."""
    g = Writer(21)

    def linear(x, width):
        weights = codes(np.uint8, width, 1, 16, seed=len(g.weights)), g.weight(width) / 8
        return g.MatMulNBits(x, *weights, K=32, N=width, bits=4, block_size=32, domain=MS)

    table = codes(np.uint8, 20, 16), g.weight(20, 1)
    x = g.GatherBlockQuantized(table[0], "ids", table[1], block_size=32, domain=MS)
    lengths = (
        g.Cast(g.Sub(g.ReduceSum("mask", [1], keepdims=0), [1]), to=6),
        g.Cast(_size(g, "mask", 1), to=6),
    )
    qkv = linear(g.SimplifiedLayerNormalization(x, g.weight(32), axis=-1), 64)
    inputs = qkv, None, None, "past_key", "past_value", *lengths, g.weight(16, 8), g.weight(16, 8)
    y, k, v = g.GroupQueryAttention(*inputs, num_heads=2, kv_num_heads=1, do_rotary=1, outputs=3, domain=MS)
    h = g.SkipSimplifiedLayerNormalization(x, linear(y, 32), g.weight(32), domain=MS)
    gate = linear(h, 32)
    y = linear(g.Mul(g.Mul(gate, g.Sigmoid(gate)), linear(h, 32)), 32)
    past = {"past_key": normal(1, 1, 3, 16), "past_value": normal(1, 1, 3, 16, seed=1)}
    return g.model({"ids": np.array([[7, 3]]), "mask": np.ones((1, 5), np.int64)} | past, y, k, v)


def onnxruntime_optimizer():
    g = Writer(14)
    ids, mask = g.Cast("ids", to=6), g.Cast("mask", to=6)
    tables = g.weight(20, 32), g.weight(9, 32), None, g.weight(32), g.weight(32)
    x, lengths = g.EmbedLayerNormalization(ids, None, *tables, mask, outputs=2, domain=MS)
    y = g.Attention(x, g.weight(32, 96), g.weight(96), lengths, num_heads=4, domain=MS)
    norm = g.weight(32), g.weight(32), g.weight(32)
    x = g.SkipLayerNormalization(g.MatMul(y, g.weight(32, 32)), x, *norm, domain=MS)
    y = g.BiasGelu(g.MatMul(x, g.weight(32, 48)), g.weight(48), domain=MS)
    return g.model(_tokens(), y)


def paddle():
    """An Identity after most operations, q, k and v from one product, and hard swish as a Clip."""
    g = Writer(11)
    x = g.Identity("x")
    y = g.Identity(g.linear(g.Identity(_layer_norm(g, x)), 96))
    qkv = g.Transpose(g.Reshape(y, [0, -1, 3, 4, 8]), perm=[2, 0, 3, 1, 4])
    q, k, v = (g.Squeeze(g.Slice(qkv, [i], [i + 1], [0], [1]), axes=[0]) for i in range(3))
    q = g.Identity(g.Mul(g.Identity(q), 0.35))
    p = g.Identity(g.Softmax(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), axis=3))
    y = g.Reshape(g.Transpose(g.MatMul(p, v), perm=HEADS), [0, -1, 32])
    y = g.Identity(g.linear(g.Identity(g.Add(x, g.Identity(g.Identity(g.linear(y)))))))
    return g.model({"x": normal(2, 5, 32)}, g.Div(g.Mul(y, g.Clip(g.Add(y, 3.0), 0.0, 6.0)), 6.0))


def tf2onnx():
    """Sizes pass through int32, a dense layer works on a matrix, and a layer norm is a folded batch norm."""
    g = Writer(15)

    def reshaped(y, like, *last):
        front = g.Slice(g.Cast(g.Shape(like), to=6), [0], [2], [0])
        return g.Reshape(y, g.Cast(g.Concat(front, np.int32(last), axis=0), to=7))

    def dense(y):
        return g.Add(reshaped(g.MatMul(g.Reshape(y, [-1, 32]), g.weight(32, 32)), y, 32), g.weight(32))

    mean = g.ReduceMean("x", axes=[2])
    centred = g.Sub("x", mean)
    variance = g.ReduceMean(g.Mul(centred, centred), axes=[2])
    factor = g.Mul(g.Reciprocal(g.Sqrt(g.Add(variance, 1e-6))), g.weight(32))
    x = g.Add(g.Mul("x", factor), g.Sub(g.weight(32), g.Mul(mean, factor)))
    q, k, v = (g.Transpose(reshaped(dense(x), x, 4, 8), perm=p) for p in (HEADS, [0, 2, 3, 1], HEADS))
    mask = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze("mask", [1, 2]), to=1)), -1e4)
    y = g.MatMul(g.Softmax(g.Add(g.Mul(g.MatMul(q, k), 0.35), mask)), v)
    y = dense(reshaped(g.Transpose(y, perm=HEADS), x, 32))
    curve = g.Tanh(g.Mul(g.Add(y, g.Mul(g.Pow(y, 3.0), 0.044715)), 0.7978845608))
    return g.model(
        {"x": normal(2, 5, 32), "mask": _tokens()["mask"]}, g.Mul(g.Mul(y, 0.5), g.Add(curve, 1.0))
    )


def keras():
    """Keras' MultiHeadAttention through tf2onnx: every product is an Einsum."""
    g = Writer(15)
    q, k, v = (
        g.Add(g.Einsum("x", g.weight(32, 4, 8), equation="abc,cde->abde"), g.weight(4, 8)) for _ in range(3)
    )
    p = g.Softmax(g.Einsum(k, g.Mul(q, 0.35), equation="aecd,abcd->acbe"), axis=3)
    y = g.Einsum(g.Einsum(p, v, equation="acbe,aecd->abcd"), g.weight(4, 8, 32), equation="abcd,cde->abe")
    y = g.Einsum(_layer_norm(g, g.Add("x", y)), g.weight(32, 48), equation="...c,cd->...d")
    return g.model({"x": normal(2, 5, 32)}, _erf_gelu(g, y))
