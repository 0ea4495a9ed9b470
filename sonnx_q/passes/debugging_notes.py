"""Drop what exporters leave in a file for debugging."""

import onnx_ir as ir

from sonnx_q.graph.edit import graphs_of, values_of

# PyTorch's exporters leave each node's stack trace, module path and FX node.
_DEBUGGING_KEYS = ("pkg.torch.", "pkg.onnxscript.", "namespace")


def drop_debugging_notes(model: ir.Model) -> None:
    """In place. What the model and its ports say of themselves stays."""
    for graph in graphs_of(model.graph):
        for node in graph:
            node.doc_string = None
        for holder in (graph, *graph, *values_of(graph)):
            for key in [key for key in holder.metadata_props if key.startswith(_DEBUGGING_KEYS)]:
                del holder.metadata_props[key]
