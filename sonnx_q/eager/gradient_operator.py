"""The Gradient operator: the nodes between its variables and its result, replayed and walked backwards."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from sonnx_q.eager.backward import gradients
from sonnx_q.eager.interpreter import TapeInterpreter
from sonnx_q.eager.tape import differentiating
from sonnx_q.eager.tensor import constant
from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import Array, DType
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.copying import Copier
from sonnx_q.graph.nodes import ancestors
from sonnx_q.ops.interpreter import Subgraph
from sonnx_q.ops.optimizers import DOMAIN
from sonnx_q.ops.registry import INTERNAL, expansion, operator


@operator("Backward", domain=INTERNAL)
def backward(*inputs: Array, body: Subgraph, variables: int) -> tuple[Array, ...]:
    """The gradients of the sum of the body's result with respect to its first `variables` inputs."""
    leaves = [constant(x) for x in inputs]
    for leaf in leaves[:variables]:
        leaf.requires_grad = leaf.stores_grad = True
    scope = {value: constant(x) for value, x in body.captured.items()}
    with differentiating():
        [y] = Subgraph(body.graph, scope, TapeInterpreter())(*leaves)
    found = gradients(y, np.ones_like(y.data)) if y.requires_grad else {}
    return tuple(found[id(x)].data if id(x) in found else np.zeros_like(x.data) for x in leaves[:variables])


@backward.types
def _(*dtypes: DType | None, body: ir.Graph, variables: int) -> Sequence[DType | None]:
    return dtypes[:variables]


@expansion("Gradient", domain=DOMAIN)
def gradient(
    g: Builder, *inputs: Value, xs: Sequence[str], y: str, zs: Sequence[str] = ()
) -> tuple[Value, ...]:
    graph = g.replaced.graph
    assert isinstance(graph, ir.Graph)
    named = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    if unknown := [name for name in (*xs, *zs, y) if name not in named]:
        raise InvalidModelError(f"the graph has no value named {unknown[0]!r}")
    copies: dict[Value | None, Value | None] = {}
    copier = Copier(g, copies, {})
    arguments = [copier.value(named[name]) for name in (*xs, *zs)]
    for argument, given in zip(arguments, inputs, strict=True):
        argument.type, argument.const_value = given.type, None
    between = ancestors([named[y]], lambda x: x in copies or x.graph is not graph)
    if g.replaced in between:
        raise InvalidModelError(f"{y!r} depends on its own gradient")
    nodes = [copier.node(node) for node in between]
    nodes.append(ir.Node("", "Identity", [copies.get(named[y], named[y])], outputs=[ir.Value(name=g.name())]))
    body = ir.Graph(arguments, nodes[-1].outputs, nodes=nodes, name="differentiated")
    return g.many(len(xs), "Backward", *inputs, domain=INTERNAL, body=body, variables=len(xs))
