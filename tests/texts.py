"""Models written in ONNX's text syntax."""

import numpy as np
import onnx

import sonnx_q
from tests.support import run_onnxruntime


def parsed(text, opset=21, **domains):
    """A graph, and any functions after it. An underscore in a domain's keyword stands for a dot."""
    imports = {"": opset} | {name.replace("_", "."): version for name, version in domains.items()}
    listed = ", ".join(f'"{name}": {version}' for name, version in imports.items())
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{listed}]> {text}")


def assert_agrees_with_onnxruntime(model, **feed):
    for actual, expected in zip(sonnx_q.run_model(model, feed), run_onnxruntime(model, feed), strict=True):
        pairs = zip(actual, expected, strict=True) if isinstance(expected, list) else [(actual, expected)]
        for a, b in pairs:
            np.testing.assert_allclose(a, b, 1e-5, 1e-6, strict=True)
