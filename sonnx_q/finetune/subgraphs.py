"""Quantizers inside If, Loop and Scan.

Such a node is one entry on the tape, so its subgraphs have to say all that they do. A copy of it is given
the nodes that round activations, and reads rounded weights and the quantizers' scales from outside.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.eager.interpreter import TapeInterpreter
from sonnx_q.eager.tape import Mode, no_record
from sonnx_q.eager.tensor import Tensor
from sonnx_q.export.fused import dissolve
from sonnx_q.finetune.structure import Site
from sonnx_q.formats.dtypes import FLOAT32, onnx_type
from sonnx_q.graph.builder import Builder
from sonnx_q.graph.copying import Copier
from sonnx_q.graph.edit import discard
from sonnx_q.graph.nodes import ancestors, error_context, operands, reads_of
from sonnx_q.graph.shapes import rank_of
from sonnx_q.layer.quantizer import Quantizer
from sonnx_q.ops.interpreter import Interpreter, Scope
from sonnx_q.passes.normalize import normalize_node

_logger = logging.getLogger("sonnx_q.finetune")


class _Ranges(Interpreter):
    """Notes the extremes of some nodes' first inputs."""

    def __init__(self, nodes: Sequence[ir.Node]) -> None:
        self.seen: dict[ir.Node, list[Any]] = {node: [] for node in nodes}

    def step(self, node: ir.Node, scope: Scope) -> None:
        if node in self.seen:
            x = self.read(operands(node, 1)[0], scope)
            self.seen[node] += [x.min(initial=0), x.max(initial=0)]
        super().step(node, scope)


def observe(node: ir.Node, scope: Scope, quantizers: Mapping[Site, Quantizer]) -> None:
    """Update the quantizers' ranges from a run of the node in floats, once for all its iterations."""
    if observing := {site.node: x for site, x in quantizers.items() if x.is_observing}:
        ranges = _Ranges(list(observing))
        ranges.step(node, {x: scope[x].data for x in reads_of(node)})
        for inner, quantizer in observing.items():
            if ranges.seen[inner]:
                quantizer.observe(np.array(ranges.seen[inner]))


def setting_of(quantizers: Mapping[Site, Quantizer]) -> tuple[Any, ...]:
    """All that a `QuantizedCopy` depends on."""
    return tuple((site, x.row, x.has_range, Mode.training) for site, x in quantizers.items())


class QuantizedCopy:
    """Of a node with subgraphs. The markers in `broken` have a quantizer in their decomposition."""

    def __init__(
        self, node: ir.Node, quantizers: Mapping[Site, Quantizer], broken: Sequence[ir.Node], scope: Scope
    ) -> None:
        self._original = node
        self._outer = {x: ir.Value(name=x.name, type=x.type, shape=x.shape) for x in reads_of(node)}
        self._stand_ins: dict[tuple[Site, str], ir.Value] = {}
        copies: dict[ir.Value | None, ir.Value | None] = {**self._outer}  # type: ignore[dict-item]
        self._node = Copier(Builder(node, normalize_node), copies, {}).node(node)
        for old, new in copies.items():
            if old is not None and new is not None:
                new.name = old.name
        twins = {y: copy.producer() for y, copy in copies.items() if copy is not None}
        for site, quantizer in quantizers.items():
            with error_context(site.node), no_record():
                self._wire(twins[site.node.outputs[0]], site, quantizer, _operands(site, quantizer, scope))
        for marker in broken:
            if (twin := twins.get(marker.outputs[0])) is not None:
                dissolve(twin)

    def step(self, scope: Scope, quantizers: Mapping[Site, Quantizer]) -> None:
        """Apply the copy in the node's place."""
        local = {stand_in: scope[x] for x, stand_in in self._outer.items()}
        for site, quantizer in quantizers.items():
            with error_context(site.node):
                tensors = _operands(site, quantizer, scope)
            local |= {self._stand_ins[site, role]: x for role, x in tensors.items()}
        TapeInterpreter().step(self._node, local)
        scope.update(
            (y, local[own]) for y, own in zip(self._original.outputs, self._node.outputs, strict=True)
        )

    def _wire(
        self, node: ir.Node | None, site: Site, quantizer: Quantizer, tensors: Mapping[str, Tensor]
    ) -> None:
        assert node is not None
        given = {
            role: ir.val(f"{site.label}.{role}", onnx_type(x.data.dtype), x.shape)
            for role, x in tensors.items()
        }
        self._stand_ins |= {(site, role): x for role, x in given.items()}
        x, *stored = operands(node, 3)
        for position, (role, old) in enumerate(zip(("weight", "bias"), stored, strict=True), 1):
            if role in given:
                node.replace_input_with(position, given[role])
                discard(old)
        if "scale" not in given:
            return
        g, weight, axes = Builder(node, normalize_node), tensors["weight"], site.axes
        k = weight.shape[axes.k_in_w] * (node.attributes.get_int("group", 1) if node.op_type == "Conv" else 1)
        is_half = weight.data.dtype != FLOAT32
        wide = g("Cast", x, to=int(onnx_type(FLOAT32))) if is_half else x
        rank = weight.ndim() if axes.k_in_x > 0 else rank_of(x)
        y = quantizer.rounded_input(g, wide, given["scale"], given.get("zero_point"), axes.k_in_x, k, rank)
        node.replace_input_with(0, g("Cast", y, to=int(onnx_type(weight.data.dtype))) if is_half else y)


def _operands(site: Site, quantizer: Quantizer, scope: Scope) -> dict[str, Tensor]:
    """What a site reads from outside, by role. Weights are constant, so they can be computed there."""
    stored = operands(site.node, 3)[1 : 2 + site.has_float_bias]
    w, *bias = TapeInterpreter().evaluate(ancestors(stored, scope.__contains__), dict(scope), stored)
    tensors = {"weight": quantizer.rounded_weight(w, site.axes)}
    if quantizer.has_range:
        tensors["scale"] = quantizer.scale
        if not quantizer.has_blocks:
            tensors["zero_point"] = quantizer.zero_point
        if bias:
            tensors["bias"] = quantizer.rounded_bias(bias[0], w, site.axes)
    return tensors


def warn_of_unreached(quantizers: Mapping[Site, Quantizer]) -> None:
    unreached = [site.label for site, x in quantizers.items() if x.row is not None and not x.has_range]
    if unreached and not Mode.training:
        _logger.warning(
            "no input has reached these layers, so their inputs stay float: %s", ", ".join(unreached)
        )
