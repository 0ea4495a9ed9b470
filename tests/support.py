"""Small models, and the oracle that they are held to."""

import numpy as np
import onnxruntime
import pytest
from onnx import ValueInfoProto, defs, helper, numpy_helper

HAS_OPSET_29 = defs.onnx_opset_version() >= 29
needs_onnx_1_24 = pytest.mark.skipif(
    not HAS_OPSET_29, reason="needs the schemas or the reference of onnx 1.24"
)


def model_of(nodes, inputs, outputs=("y",), weights=None, opset=21):
    """A model whose inputs have the types and shapes of the arrays in `inputs`."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    initializers = [numpy_helper.from_array(np.asarray(w), name) for name, w in (weights or {}).items()]
    graph = helper.make_graph(
        nodes, "test", declared, [ValueInfoProto(name=y) for y in outputs], initializers
    )
    opsets = {"": opset} | {node.domain: 1 for node in nodes if node.domain}
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid(*o) for o in opsets.items()], ir_version=11
    )


def run_onnxruntime(model, inputs):
    """Node by node, with no rewrites."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # or int8 sums saturate on AVX2
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)
