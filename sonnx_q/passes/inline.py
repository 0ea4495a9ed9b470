"""Replace the calls of a model's own functions by their bodies, and remember where each node came from."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from sonnx_q.errors import InvalidModelError, UnsupportedError
from sonnx_q.graph.edit import DERIVED_FROM
from sonnx_q.graph.nodes import nodes_of
from sonnx_q.graph.schemas import schema_of

_TAG = "sonnx_q.from"


def inline_functions(model: ir.Model) -> None:
    """In place. An inlined node is named `<call>/<node>`."""
    if not model.functions:
        return
    for function in model.functions.values():
        _adopt_opsets(function, model.opset_imports)
    # The inliner hands a call's metadata down to each node of the body.
    for i, graph in enumerate([model.graph, *(function.graph for function in model.functions.values())]):
        for node in nodes_of(graph):
            node.metadata_props[f"{_TAG} {i} {node.name}"] = node.op_type
    try:
        InlinePass()(model)
    except (ir.passes.PassError, ValueError, RecursionError) as error:
        raise InvalidModelError(f"the functions cannot be inlined: {error.__cause__ or error}") from error
    for node in nodes_of(model.graph):
        tags = [key for key in node.metadata_props if key.startswith(_TAG)]
        path = [(key.split(" ", 2)[2], node.metadata_props.pop(key)) for key in tags]
        node.version = None
        if len(path) > 1:
            node.name, node.meta[DERIVED_FROM] = "/".join(name for name, _ in path), path


def _adopt_opsets(function: ir.Function, opsets: dict[str, int]) -> None:
    """A function may import another version than its model, as long as its operators are the same in both."""
    for node in nodes_of(function.graph):
        own = function.opset_imports[node.domain]
        versions = (own, opsets.setdefault(node.domain, own))
        schemas = [schema_of(node.op_type, version, node.domain) for version in versions]
        if len({schema and schema.since_version for schema in schemas}) > 1:
            raise UnsupportedError(
                f"function {function.name!r} has {node.op_type} of opset {own}, "
                f"which is another operator in the model's opset {versions[1]}"
            )
    function.opset_imports.update({d: opsets[d] for d in function.opset_imports if d in opsets})
