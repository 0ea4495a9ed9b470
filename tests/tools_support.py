"""Models in ONNX's text syntax, for the tests of tools that rewrite them."""

import numpy as np
import onnx
from onnx import numpy_helper

import sonnx_q


def parsed(text, opset=21, ir_version=10, **weights):
    """Each node of the text is named after its first output. A subgraph gets the weights that it declares."""
    imports = f'"": {opset}, "trt": 1, "own": 1, "com.microsoft": 1'
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]>{text}")
    for graph in graphs(model):
        for declared in [value for value in graph.value_info if value.name in weights]:
            graph.initializer.append(numpy_helper.from_array(weights.pop(declared.name), declared.name))
            graph.value_info.remove(declared)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(w), n) for n, w in weights.items())
    for node in nodes(model):
        node.name = node.name or node.output[0]
    return model


def graphs(model):
    found = [model.graph]
    for graph in found:
        found += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return found


def nodes(model, op_type=None):
    every = [node for body in [*graphs(model), *model.functions] for node in body.node]
    return [node for node in every if op_type in (None, node.op_type)]


def weights(model):
    return {w.name: numpy_helper.to_array(w) for graph in graphs(model) for w in graph.initializer}


def attributes(node):
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


def types(model):
    """The NumPy name of each tensor's type, by ONNX's own inference."""
    found = {name: w.dtype.name for name, w in weights(model).items()}
    for graph in graphs(onnx.shape_inference.infer_shapes(model, strict_mode=True)):
        for value in (*graph.input, *graph.value_info, *graph.output):
            if code := value.type.tensor_type.elem_type:
                found[value.name] = onnx.helper.tensor_dtype_to_np_dtype(code).name
    return found


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def run_checked(model, **feed):
    """Outputs as float64, of a model that must pass the full check. Inputs take their declared types."""
    onnx.checker.check_model(model, full_check=True)
    declared = {x.name: x.type.tensor_type.elem_type for x in model.graph.input}
    feed = {
        n: np.asarray(x).astype(onnx.helper.tensor_dtype_to_np_dtype(declared[n])) for n, x in feed.items()
    }
    return [y.astype(np.float64) for y in sonnx_q.prepare(model).run(feed)]


def assert_near(got, wanted, share):
    """Within a share of the largest value."""
    for y, want in zip(got, wanted, strict=True):
        np.testing.assert_allclose(y, np.asarray(want, np.float64), 0, share * float(np.abs(want).max()))
