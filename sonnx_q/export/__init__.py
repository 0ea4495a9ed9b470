"""From the tape to a graph: its nodes, its shapes, and the opset that holds it."""
