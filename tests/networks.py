"""Small random networks with the traits that make quantization hard, and data for them."""

import numpy as np
from onnx import helper, shape_inference
from onnx.helper import make_node

from tests.support import model_of, run_onnxruntime


def normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def network(nodes, x, weights, open_axes=(0,), outputs=("y",), opset=21):
    """A checkable model of one input "x", whose nodes are named after their outputs."""
    for node in nodes:
        node.name = f"{node.output[0]}_node"
    model = model_of(nodes, {"x": x}, outputs, weights, opset)
    for axis in open_axes:
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"n{axis}"
    model.ir_version = helper.find_min_ir_version_for(model.opset_import)
    return shape_inference.infer_shapes(model)


def tokens(seed, count=4, rows=48, width=64, outliers=True):
    """Feeds of differing lengths, with correlated channels of which a few are large."""
    mixing = normal(99, width, width) * np.geomspace(0.3, 0.01, width, dtype=np.float32)[:, None]
    gains = np.where((np.arange(width) % 19 == 3) & outliers, 12, 1).astype(np.float32)
    return [{"x": (normal([seed, i], rows + i, width) @ mixing + 0.3) * gains} for i in range(count)]


def mlp(depth=2, width=64, opset=21):
    nodes, weights, x = [], {}, "x"
    for i in range(depth):
        weights |= {
            f"w{i}": normal(i, width, width, scale=(2 / width) ** 0.5),
            f"b{i}": normal(i, width, scale=0.1),
        }
        nodes.append(make_node("MatMul", [x, f"w{i}"], [f"product{i}"]))
        nodes.append(make_node("Add", [f"product{i}", f"b{i}"], ["y" if i == depth - 1 else f"sum{i}"]))
        if i < depth - 1:
            nodes.append(make_node("Relu", [f"sum{i}"], [x := f"relu{i}"]))
    return network(nodes, normal(0, 1, width), weights, opset=opset)


def sentences(seed, count=4):
    return [{"x": feed["x"][None]} for feed in tokens(seed, count, outliers=False)]


def transformer_block(width=64):
    """A norm with a few large gains, a feed-forward layer, and a residual connection around them."""
    weights = {
        "gain": np.where(np.arange(width) % 19 == 3, 20, 1).astype(np.float32),
        "shift": normal(1, width, scale=0.1),
        "up": normal(2, width, 2 * width, scale=0.03),
        "down": normal(3, 2 * width, width, scale=0.1),
    }
    nodes = [
        make_node("LayerNormalization", ["x", "gain", "shift"], ["normed"]),
        make_node("MatMul", ["normed", "up"], ["raised"]),
        make_node("Gelu", ["raised"], ["active"]),
        make_node("MatMul", ["active", "down"], ["lowered"]),
        make_node("Add", ["x", "lowered"], ["y"]),
    ]
    return network(nodes, normal(0, 1, 1, width), weights, (1,))


def images(seed, count=4):
    return [{"x": normal([seed, i], 2, 3, 12, 12).cumsum(-1) / 3} for i in range(count)]


def resnet():
    shapes = {"w0": (16, 3, 3, 3), "w1": (16, 16, 3, 3), "w2": (16, 16, 1, 1), "w3": (10, 16)}
    weights = {n: normal(i, *s, scale=np.prod(s[1:]) ** -0.5) for i, (n, s) in enumerate(shapes.items())}
    weights |= {f"b{i}": normal(i, s[0], scale=0.2) for i, s in enumerate(shapes.values())}
    nodes = [
        make_node("Conv", ["x", "w0", "b0"], ["stem"], pads=[1] * 4),
        make_node("Relu", ["stem"], ["stem_relu"]),
        make_node("MaxPool", ["stem_relu"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        make_node("Conv", ["pooled", "w1", "b1"], ["inner"], pads=[1] * 4),
        make_node("Relu", ["inner"], ["inner_relu"]),
        make_node("Conv", ["inner_relu", "w2", "b2"], ["branch"]),
        make_node("Add", ["branch", "pooled"], ["joined"]),
        make_node("Relu", ["joined"], ["joined_relu"]),
        make_node("GlobalAveragePool", ["joined_relu"], ["mean"]),
        make_node("Flatten", ["mean"], ["features"]),
        make_node("Gemm", ["features", "w3", "b3"], ["y"], transB=1),
    ]
    return network(nodes, normal(0, 1, 3, 12, 12), weights)


def distance(found, expected):
    found, expected = (np.concatenate([np.ravel(x).astype(float) for x in xs]) for xs in (found, expected))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def error_of(changed, original, feeds, run=run_onnxruntime):
    """The first output's relative L2 error, with `run` running the changed model."""
    return distance([run(changed, x)[0] for x in feeds], [run_onnxruntime(original, x)[0] for x in feeds])
