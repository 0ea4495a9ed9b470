"""Single ONNX nodes, as SINGA's importer shows them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from sonnx_q.eager.tensor import Tensor, as_tensor, whole
from sonnx_q.errors import InputError
from sonnx_q.finetune.imported import ImportedGraph
from sonnx_q.formats.dtypes import onnx_type
from sonnx_q.functional.elementwise import truth
from sonnx_q.graph.repair import newest_opset
from sonnx_q.graph.schemas import parameter_at, schema_of
from sonnx_q.graph.source import Source


class OnnxAttributes(dict[str, Any]):
    """A node's attributes as Python values. Strings stay bytes, and tensors stay protos.

    Example:
        >>> sonnx.OnnxAttributes.from_onnx(onnx.helper.make_node("Flatten", ["a"], ["b"], axis=2).attribute)
        {'axis': 2}
    """

    @staticmethod
    def from_onnx(args: Iterable[onnx.AttributeProto]) -> "OnnxAttributes":
        """Read `args`, the `attribute` field of a NodeProto."""
        return OnnxAttributes({attribute.name: helper.get_attribute_value(attribute) for attribute in args})


class OnnxNode:
    """The NodeProto `node` as plain, editable Python. Every input is an operand here, so none is consumed.

    Attributes:
        name: The node's.
        op_type: Its operator.
        domain: That operator's domain.
        attrs: Its `OnnxAttributes`.
        inputs: The names of what it reads.
        outputs: The names of what it gives.

    Example:
        >>> node = sonnx.OnnxNode(onnx.helper.make_node("Flatten", ["a"], ["b"], axis=2))
        >>> node.op_type, node.getattr("axis")
        ('Flatten', 2)
    """

    def __init__(self, node: onnx.NodeProto) -> None:
        if not isinstance(node, onnx.NodeProto):
            raise InputError(f"expected an onnx.NodeProto, not {type(node).__name__}")
        self.name, self.op_type, self.domain = node.name, node.op_type, node.domain
        self.attrs = OnnxAttributes.from_onnx(node.attribute)
        self.inputs, self.outputs = list(node.input), list(node.output)
        self.consumed_inputs: list[str] = []
        self.attr_inputs: dict[str, Any] = {}
        self.weight_inputs: dict[str, Any] = {}
        self._types = {attribute.name: attribute.type for attribute in node.attribute}

    def getattr(self, key: str, default: Any = None) -> Any:
        """The attribute `key`, or `default` if the node lacks it."""
        return self.attrs.get(key, default)

    def to_proto(self) -> onnx.NodeProto:
        """The node as it is now."""
        node = helper.make_node(self.op_type, self.inputs, self.outputs, self.name, domain=self.domain)
        for key, value in self.attrs.items():
            is_empty = isinstance(value, list) and not value
            node.attribute.append(
                helper.make_attribute(key, value, attr_type=self._types.get(key) if is_empty else None)
            )
        return node


def model_of_nodes(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[str],
    opsets: Mapping[str, int],
) -> onnx.ModelProto:
    graph = helper.make_graph(nodes, "nodes", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
    imports = {node.domain: newest_opset(node.domain) for node in nodes} | dict(opsets)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid(*pair) for pair in imports.items()])


class NodeOperator:
    """One node that runs on the tape, as `get_op` and `SingaRep.layers` give it.

    Example:
        >>> node, operator = sonnx.prepare("model.onnx").layers[2]
        >>> node.op_type, operator(w - 2)
        ('Relu', ([0. 0.],))
    """

    def __init__(self, node: OnnxNode | onnx.NodeProto, opset: int, examples: Sequence[Any] = ()) -> None:
        """Last inputs that a call leaves out come from `examples`, as SINGA 3.0 omits Reshape's shape."""
        self.node = node if isinstance(node, OnnxNode) else OnnxNode(node)
        self.opset, self._examples = opset, list(examples)
        self._latest: tuple[Any, ImportedGraph] | None = None

    def __call__(self, *xs: Any) -> tuple[Tensor, ...]:
        """A tuple of the node's outputs, from the Tensors `xs` for its inputs."""
        given, names = [*xs, *self._examples[len(xs) :]], self.node.inputs
        present = [name for name in names if name]
        if len(given) not in (len(names), len(present)):
            raise InputError(
                f"got {len(given)} inputs; {self.node.op_type} reads {', '.join(present) or 'none'}"
            )
        pairs = zip(names if len(given) == len(names) else present, given, strict=True)
        feed = {name: self._operand(name, as_tensor(x)) for name, x in pairs if name}
        types = [(name, onnx_type(x.data.dtype), x.shape) for name, x in feed.items()]
        results = [name for name in self.node.outputs if name]
        # What an old form means may depend on ranks.
        if (latest := self._latest) is None or latest[0] != types:
            declared = [helper.make_tensor_value_info(*facts) for facts in types]
            model = model_of_nodes([self.node.to_proto()], declared, results, {"": self.opset})
            latest = self._latest = types, ImportedGraph(Source(model))
        return tuple(latest[1].run(feed, results))

    def _operand(self, name: str, x: Tensor) -> Tensor:
        """SINGA programs have only int32 for sizes, and only floats for truth."""
        schema = schema_of(self.node.op_type, self.opset, self.node.domain)
        if schema is None or not schema.inputs:
            return x
        parameter = parameter_at(schema.inputs, self.node.inputs.index(name))
        if parameter.types == {"tensor(int64)"}:
            return whole(x)
        return truth(x) if parameter.types == {"tensor(bool)"} else x
