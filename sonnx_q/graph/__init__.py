"""Reading, repairing and writing graphs. `onnx-ir` is the only graph type below the public edge."""
