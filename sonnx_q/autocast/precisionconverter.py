"""Convert the nodes that the caller names to float16 or bfloat16, with ModelOpt's interface."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir

from sonnx_q.autocast._casts import Caster
from sonnx_q.autocast._plan import Plan, has_a_precision, plan_for
from sonnx_q.autocast._prepare import lineages, names_in, prepare
from sonnx_q.autocast._types import (
    InitializerConsumerTracker,
    InputIndexTracker,
    PrecisionTypes,
    log,
    low_type,
)
from sonnx_q.errors import InputError
from sonnx_q.graph.nodes import nodes_of
from sonnx_q.graph.save import to_proto
from sonnx_q.graph.source import Source

__all__ = ["InitializerConsumerTracker", "InputIndexTracker", "PrecisionConverter", "PrecisionTypes"]


class PrecisionConverter:
    """Makes mixed-precision copies of one model, in which the caller chooses the nodes.

    `keep_io_types`, `low_precision_type`, `init_conversion_max_bytes`, `custom_ops` and `trt_plugins` are as
    for `convert_to_mixed_precision`.

    Args:
        model: A float32 model, which is left unchanged.
        value_info_map: Types of values that it does not declare, such as a custom operator's outputs.
        initializer_map: Not used: the model is read directly.
        node_to_init_map: Not used.
        min_opset: The model is converted to this opset if its own is lower.
        max_ir_version: Caps the IR version.

    Example:
        >>> original = onnx.load("model.onnx")
        >>> converter = precisionconverter.PrecisionConverter(original, {}, {}, {}, keep_io_types=True)
        >>> mixed = converter.convert([], [original.graph.node[0].name])
        >>> [node.op_type for node in mixed.graph.node][:3]
        ['Cast', 'MatMul', 'Cast']
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        value_info_map: Mapping[str, onnx.ValueInfoProto],
        initializer_map: Mapping[str, onnx.TensorProto],
        node_to_init_map: Mapping[str, Sequence[onnx.TensorProto]],
        keep_io_types: bool = False,
        low_precision_type: str = "fp16",
        init_conversion_max_bytes: int | None = None,
        custom_ops: Collection[str] | None = None,
        min_opset: int = 13,
        max_ir_version: int | None = None,
        trt_plugins: Sequence[str] | None = [],
    ) -> None:
        if not isinstance(model, onnx.ModelProto):
            raise InputError(f"expected an onnx.ModelProto, as onnx.load gives, not {type(model).__name__}")
        self._model, self._declared = model, dict(value_info_map or {})
        self._low = low_type(low_precision_type)
        self._caster = Caster(self._low, keep_io_types, init_conversion_max_bytes)
        self._custom_ops = names_in(custom_ops, "custom_ops")
        self._min_opset, self._max_ir_version, self._has_plugins = (
            min_opset,
            max_ir_version,
            bool(trt_plugins),
        )

    def convert(
        self, high_precision_nodes: Sequence[str], low_precision_nodes: Sequence[str]
    ) -> onnx.ModelProto:
        """A copy of the model in which the nodes of `low_precision_nodes` have the low type, if they can.

        Those of `high_precision_nodes` stay float32. A node in neither list follows the If, Loop, Scan or
        function call around it, or else stays float32.

        Raises:
            InputError: If a name is in both lists or is no node's, or `max_ir_version` is too low.
        """
        high = set(names_in(high_precision_nodes, "high_precision_nodes"))
        low = set(names_in(low_precision_nodes, "low_precision_nodes"))
        if both := high & low:
            hint = "; give the nodes names" if "" in both else ""
            raise InputError(f"node {min(both)!r} is listed for both high and low precision{hint}")
        model = Source(self._model).model()
        is_low = self._listing(model, dict.fromkeys(high, False) | dict.fromkeys(low, True))
        self._declare(model.graph)
        prepare(model, self._min_opset, self._custom_ops, self._has_plugins)
        plans: dict[ir.Node, Plan] = {}
        for node, lineage in lineages(model.graph):
            if has_a_precision(node) and next((is_low[name] for name, _ in lineage if name in is_low), False):
                plan = plan_for(node, self._low, model.opset_imports, self._custom_ops)
                if isinstance(plan, Plan):
                    plans[node] = plan
                else:
                    log.info("%s stays in float32: %s", node.name, plan)
        self._caster.apply(model.graph, plans)
        return self._written(model)

    def _listing(self, model: ir.Model, listed: dict[str, bool]) -> dict[str, bool]:
        """The lists, under the names that loading gave to nodes with none or with that of another."""
        written = {(n.op_type, *n.output[:1]): n.name for n in _protos_of(self._model)}
        graphs = [model.graph, *(function.graph for function in model.functions.values())]
        now = {
            str(node.name): written.get((node.op_type, *(y.name for y in node.outputs[:1])))
            if "origin" in node.meta
            else node.name
            for graph in graphs
            for node in nodes_of(graph)
        }
        if unknown := listed.keys() - now.keys() - set(now.values()):
            raise InputError(f"the model has no node named {min(unknown)!r}")
        return {name: listed[was] for name, was in now.items() if was in listed} | listed

    def _declare(self, graph: ir.Graph) -> None:
        """`value_info_map` may know types that the model does not state, such as a custom operator's."""
        for node in nodes_of(graph):
            for y in node.outputs:
                if y.type is None and y.name in self._declared:
                    ir.serde.deserialize_value_info_proto(self._declared[y.name], y)

    def _written(self, model: ir.Model) -> onnx.ModelProto:
        if self._max_ir_version is not None:
            model.ir_version = min(model.ir_version, self._max_ir_version)
        proto = to_proto(model)
        if self._max_ir_version is not None and proto.ir_version > self._max_ir_version:
            raise InputError(
                f"max_ir_version is {self._max_ir_version}, but opset {model.opset_imports['']} "
                f"and the model's types need IR version {proto.ir_version}"
            )
        return proto


def _protos_of(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    pending = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for node in pending:
        pending += [inner for attribute in node.attribute for inner in attribute.g.node]
        yield node
