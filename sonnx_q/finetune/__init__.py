"""From an ONNX model to a trainable one."""
