"""Export to ONNX and import from it, under SINGA's names."""
