"""Small models in the spelling of onnxruntime-genai's builder and of ONNX Runtime's optimizer.

Run with the first release on the path, this file writes the pickles and checkpoints in `first_release`.
"""

import pickle
from pathlib import Path

import numpy as np
from onnx.helper import make_node

from sonnx_q import autograd, opt, sonnx
from sonnx_q.tensor import Tensor
from tests.networks import normal
from tests.support import model_of
from tests.tools_support import parsed

STORED = Path(__file__).parent / "first_release"


def contrib(op_type, inputs, outputs, **attributes):
    return make_node(op_type, inputs.split(","), outputs.split(","), domain="com.microsoft", **attributes)


def octets(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def decoder():
    """Two layers, and a table that is tied to the head."""
    empty = np.zeros((1, 1, 0, 16), np.float32)
    feed = {
        "ids": np.array([[3, 1, 4, 1]]),
        "k": empty,
        "v": empty,
        "lens": np.int32([3]),
        "total": np.array(4, np.int32),
    }
    angles = np.outer(np.arange(8), 1e4 ** -(np.arange(8) / 8)).astype(np.float32)
    weights = {"cos": np.cos(angles), "sin": np.sin(angles), "gain": 1 + normal(0, 32, scale=0.1)}
    weights |= {
        "head": octets(0, 10, 1, 16),
        "head_scales": np.full((10, 1), 0.05, np.float32),
        "rows": [10, 16],
    }
    blocks = {"K": 32, "bits": 4, "block_size": 32}
    nodes = [
        make_node("Reshape", ["head", "rows"], ["table"]),
        contrib("GatherBlockQuantized", "table,ids,head_scales", "s0", bits=4, block_size=32),
        make_node("SimplifiedLayerNormalization", ["s0", "gain"], ["n0"], epsilon=1e-5),
    ]
    for i in range(2):
        weights |= {f"qkv{i}": octets(1 + i, 64, 1, 16), f"scales{i}": np.full((64, 1), 0.03, np.float32)}
        nodes += [
            contrib("MatMulNBits", f"n{i},qkv{i},scales{i}", f"p{i}", N=64, **blocks),
            contrib(
                "GroupQueryAttention",
                f"p{i},,,k,v,lens,total,cos,sin",
                f"a{i},k{i},v{i}",
                num_heads=2,
                kv_num_heads=1,
                do_rotary=1,
            ),
            contrib(
                "SkipSimplifiedLayerNormalization", f"s{i},a{i},gain", f"n{i + 1},,,s{i + 1}", epsilon=1e-5
            ),
        ]
    nodes.append(contrib("MatMulNBits", "n2,head,head_scales", "y", N=10, accuracy_level=1, **blocks))
    return model_of(nodes, feed, ("y", "k0", "v0", "k1", "v1"), weights), feed


def encoder():
    feed = {"x": normal(0, 2, 5, 8)}
    nodes, weights, x = [], {}, "x"
    for i in range(3):
        weights |= {
            f"qkv{i}": normal(i, 8, 24, scale=0.4),
            f"bias{i}": normal(i, 24, scale=0.1),
            f"out{i}": normal(i, 8, 8),
        }
        nodes.append(contrib("Attention", f"{x},qkv{i},bias{i}", f"a{i}", num_heads=2))
        nodes.append(make_node("MatMul", [f"a{i}", f"out{i}"], [x := f"h{i}"]))
    return model_of(nodes, feed, (x,), weights), feed


def branching():
    """The first release trained the outer MatMulNBits alone."""
    layer = "com.microsoft.MatMulNBits<K = 32, N = 32, bits = 4, block_size = 32>"
    text = f"""g (float[2, 32] x, bool c) => (float[2, 32] y) {{
        h = If(c) <then_branch = t () => (float[2, 32] r) <float inner, float b>
            {{ p = {layer}(x, inner, s) r = Add(p, b) }},
            else_branch = e () => (float[2, 32] m) {{ m = Neg(x) }}>
        y = {layer}(h, outer, s)
    }}"""
    weights = {"inner": octets(0, 32, 1, 16), "outer": octets(1, 32, 1, 16), "b": normal(2, 32)}
    return parsed(text, s=np.full((32, 1), 0.03, np.float32), **weights), {
        "x": normal(3, 2, 32),
        "c": np.array(True),
    }


CASES = {
    "branching": (branching, lambda net: net),
    "decoder": (decoder, lambda net: net),
    "encoder": (encoder, lambda net: net.fake_quantize("int4", "int8")),
    "encoder_in_part": (
        encoder,
        lambda net: net.fake_quantize("int4", "int8", exclude=["qkv0", "qkv2", "out1"]),
    ),
}


def tensors(feed):
    return [Tensor(data=x, requires_grad=False) for x in feed.values()]


def train(net, feed, steps=3):
    net.train()
    optimizer = opt.Adam(0.03)
    for _ in range(steps):
        y = net.forward(*tensors(feed))[0]
        optimizer(autograd.mse_loss(y, Tensor(y.shape).set_value(0.5)))
    net.eval()
    return net


if __name__ == "__main__":
    for name, (build, change) in CASES.items():
        model, feed = build()
        net = train(change(sonnx.SONNXModel(model)), feed)
        net.save_states(STORED / f"{name}.zip", {"expected": net(*tensors(feed))[0]})
        (STORED / f"{name}.pickle").write_bytes(pickle.dumps(net))
