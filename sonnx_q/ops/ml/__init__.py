"""The classical machine-learning operators of ai.onnx.ml."""
