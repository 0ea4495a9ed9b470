"""One forward pass of an imported model, on the tape."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from sonnx_q.autograd import batchnorm_2d, dropout
from sonnx_q.eager.interpreter import TapeInterpreter
from sonnx_q.eager.tape import ImportedRun, Label
from sonnx_q.eager.tensor import Tensor, apply, constant
from sonnx_q.finetune.batch import Resized
from sonnx_q.finetune.structure import Site, Structure
from sonnx_q.finetune.subgraphs import QuantizedCopy, observe, setting_of, warn_of_unreached
from sonnx_q.graph.edit import graphs_of, is_read
from sonnx_q.graph.nodes import attributes_of, error_context, operands, subgraphs_of
from sonnx_q.layer.quantizer import Quantizer
from sonnx_q.ops.interpreter import Scope
from sonnx_q.ops.registry import Operator, attributes, find
from sonnx_q.singa_wrap import BatchNormHandle


class ForwardPass(TapeInterpreter):
    """`tracks` says whether a running statistic may move. Without it, nodes keep their inference form."""

    def __init__(
        self,
        structure: Structure,
        quantizers: Mapping[Site, Quantizer],
        tracks: Callable[[Tensor], bool] | None,
        run: ImportedRun | None = None,
        resized: Resized | None = None,
    ) -> None:
        self._structure, self._quantizers, self._tracks = structure, quantizers, tracks
        self._run, self._resized = run, resized
        self._sites = {site.node: site for site in quantizers}

    def step(self, node: ir.Node, scope: Scope) -> None:
        if (y := self._as_layer(node, scope)) is not None:
            scope[node.outputs[0]] = y
        elif node in self._sites:
            self._quantized(self._sites[node], scope)
        elif self._is_broken(node):
            scope.update(
                (y, scope[x]) for y, x in zip(node.outputs, operands(node, len(node.outputs)), strict=True)
            )
        elif inner := self._quantizers_inside(node):
            self._quantized_inside(node, scope, inner)
        else:
            super().step(node, scope)
        structure = self._structure
        for value in node.outputs:
            if value.name and value in scope and (tape_node := scope[value].creator) is not None:
                declared, node_name = structure.declared.get(value.name), structure.node_names.get(value.name)
                label = Label(value.name, declared, node_name=node_name, run=self._run)
                tape_node.labels[scope[value].output_index] = label

    def compute(
        self, node: ir.Node, op: Operator, inputs: list[Any], attributes: Mapping[str, Any]
    ) -> Sequence[Tensor]:
        if self._resized and op.name == "Reshape":
            is_stored, is_baked = (self._structure.constants.is_constant(x) for x in node.inputs)
            if is_baked and not is_stored:
                inputs = [inputs[0], constant(self._resized.target(inputs[0].shape, inputs[1].data))]
        return super().compute(node, op, inputs, attributes)

    def _is_broken(self, marker: ir.Node) -> bool:
        """A fused operator cannot say what a quantizer in its decomposition does."""
        return any(node in self._sites for node in self._structure.parts.get(marker, ()))

    def _quantized(self, site: Site, scope: Scope) -> None:
        node = site.node
        x, w, *others = (None if value is None else scope[value] for value in node.inputs)
        with error_context(node):
            x, w, b = self._quantizers[site](x, w, others[0] if site.has_float_bias else None, site.axes)
            inputs = [x, w, b] if site.has_float_bias else [x, w, *others]
            [scope[node.outputs[0]]] = apply(find(node.op_type), inputs, attributes_of(node))

    def _quantizers_inside(self, node: ir.Node) -> dict[Site, Quantizer]:
        if not self._quantizers:
            return {}
        graphs = {graph for body in subgraphs_of(node) for graph in graphs_of(body)}
        return (
            {site: x for site, x in self._quantizers.items() if site.node.graph in graphs} if graphs else {}
        )

    def _quantized_inside(self, node: ir.Node, scope: Scope, quantizers: Mapping[Site, Quantizer]) -> None:
        observe(node, scope, quantizers)
        setting, copy = node.meta.get("quantized_copy", (None, None))
        if setting != setting_of(quantizers):
            warn_of_unreached(quantizers)
            copy = QuantizedCopy(
                node, quantizers, list(filter(self._is_broken, self._structure.parts)), scope
            )
            node.meta["quantized_copy"] = setting_of(quantizers), copy
        copy.step(scope, quantizers)

    def _as_layer(self, node: ir.Node, scope: Scope) -> Tensor | None:
        """The training form of a node that was written for inference, if it has one that applies."""
        if self._tracks is None or node.op_type not in ("BatchNormalization", "Dropout"):
            return None
        if any(map(is_read, node.outputs[1:])):
            return None
        if node.op_type == "Dropout":
            x, ratio, training_mode = (None if value is None else scope[value] for value in operands(node, 3))
            if x is None or training_mode is not None or not x.requires_grad:
                return None
            return dropout(x, ratio=0.5 if ratio is None else float(ratio))
        x, scale, bias, mean, variance = (scope[value] for value in operands(node, 5))
        attrs = attributes(node)
        if attrs["training_mode"] or not (
            self._tracks(mean) and self._tracks(variance) and scale.requires_grad
        ):
            return None
        with error_context(node):
            handle = BatchNormHandle(1 - attrs["momentum"])
            return batchnorm_2d(handle, x, scale, bias, mean, variance, attrs["epsilon"])
