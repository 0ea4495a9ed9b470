"""An ONNX graph that runs on the tape, so that it can be trained and exported again."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.autograd import batchnorm_2d, dropout
from sonnx_q.eager.interpreter import TapeInterpreter
from sonnx_q.eager.tape import Label, Mode, no_record, recording
from sonnx_q.eager.tensor import Tensor, apply, as_tensor, call, constant
from sonnx_q.errors import InputError
from sonnx_q.finetune.codes import parameters_of
from sonnx_q.finetune.roles import ValueRoles
from sonnx_q.formats.dtypes import limits
from sonnx_q.graph.nodes import attributes_of, constant_of, error_context, reads_of
from sonnx_q.graph.source import Source
from sonnx_q.layer.quantizer import Quantizer
from sonnx_q.ops.contrib.fake_quantize import current_codes, master_of
from sonnx_q.ops.registry import find, weight_axes
from sonnx_q.passes.normalize import normalize
from sonnx_q.runtime.feeds import Port, by_name
from sonnx_q.singa_wrap import BatchNormHandle


class ImportedGraph:
    """Holds a copy of every constant, by name, in `tensors`. Each run reads them from there.

    With `follows_mode`, BatchNormalization and Dropout act as the framework's layers do in training.
    """

    def __init__(self, source: Source, follows_mode: bool = False) -> None:
        self._source, self._follows_mode = source, follows_mode
        self.frozen: set[str | None] = set()
        model = source.model()
        self.ports = {str(x.name): Port(x) for x in model.graph.inputs}
        self.input_names = [name for name, port in self.ports.items() if not port.has_default]
        self._declared = {y.name: None if y.shape is None else y.shape.copy() for y in model.graph.outputs}
        self.stored_names = list(model.graph.initializers)
        self.graph = normalize(model)
        self.roles = ValueRoles(self.graph, set(self.stored_names))
        self._values = ir.convenience.create_value_mapping(self.graph, include_subgraphs=False)
        self.tensors = {
            name: Tensor(data=constant_of(value), requires_grad=False, name=name)
            for name, value in self.graph.initializers.items()
        }
        self.quantizers: dict[ir.Node, Quantizer] = {}
        self._quantized = self.roles.quantized_weights()
        self._codes: dict[ir.Value, Tensor] = {}
        self._has_parameters = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "ImportedGraph":
        """The graph is shared: it never changes, and is too deep to copy by recursion."""
        twin = object.__new__(ImportedGraph)
        vars(twin).update(vars(self))
        twin.tensors, twin.frozen = copy.deepcopy(self.tensors, memo), set(self.frozen)
        twin.quantizers = {node: copy.deepcopy(x, memo) for node, x in self.quantizers.items()}
        twin._codes = dict(self._codes)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """The graph is loaded again. Its parts go by position, since made-up names differ each time."""
        values = list(self.graph.initializers.values())
        state = (
            list(self.graph.initializers),
            self.tensors,
            self.frozen,
            {i: self.quantizers[node] for i, node in enumerate(self.graph) if node in self.quantizers},
            {i: self._codes[value] for i, value in enumerate(values) if value in self._codes},
            self._has_parameters,
        )
        return ImportedGraph, (self._source, self._follows_mode), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        names, tensors, frozen, quantizers, codes, self._has_parameters = state
        renamed = dict(zip(names, self.graph.initializers, strict=True))
        nodes, values = list(self.graph), list(self.graph.initializers.values())
        self.tensors = {renamed.get(name, name): x for name, x in tensors.items()}
        self.frozen = {renamed.get(name, name) for name in frozen}
        self.quantizers = {nodes[i]: quantizer for i, quantizer in quantizers.items()}
        self._codes = {values[i]: x for i, x in codes.items()}

    def make_parameters(self) -> None:
        """Every float weight becomes a parameter, and every stored narrow one a float master of its codes."""
        if self._has_parameters:
            return
        self._has_parameters = True
        self._codes = {x: constant(self.tensors[str(x.name)].data) for x in self._quantized}
        self.restore_masters(self.master_names())
        floats = [name for name, x in self.graph.initializers.items() if self.roles.is_float_weight(x)]
        for x in (self.tensors[name] for name in floats + self.master_names()):
            if (np.abs(x.data) < limits(x.data.dtype)[1] / 8).all():  # a mask is no weight
                x.requires_grad = x.stores_grad = True

    def master_names(self) -> list[str]:
        return [str(x.name) for x in self._codes]

    def restore_masters(self, names: Collection[str]) -> None:
        """Set them to what the file's codes stand for under the present scales."""
        for value, (scale, zero_point) in self._grid_parameters(
            [self._values[name] for name in names]
        ).items():
            grid, zeros = self._quantized[value], None if zero_point is None else zero_point.data
            with error_context(value.consumers()[0]):
                master = master_of(self._codes[value].data, scale.data, zeros, grid.axis, grid.block_size)
            self.tensors[str(value.name)].data = master

    def _grid_parameters(self, weights: Collection[ir.Value]) -> dict[ir.Value, tuple[Tensor, Tensor | None]]:
        """The scale and the zero point of each."""
        values = [x for weight in weights for x in self._quantized[weight].parameters]
        with no_record():
            known = dict(zip(values, self._computed(values, {}) if values else (), strict=True))
        return {weight: parameters_of(self._quantized[weight], known) for weight in weights}

    def _constants(self, values: Collection[ir.Value]) -> dict[ir.Value, Tensor]:
        """With the codes that each master has now."""
        found = {x: self.tensors[str(x.name)] for x in values}
        for x, parameters in self._grid_parameters([x for x in values if x in self._codes]).items():
            layout = {"axis": self._quantized[x].axis, "block_size": self._quantized[x].block_size}
            [found[x]] = apply(current_codes, [found[x], self._codes[x], *parameters], layout)
        return found

    def run(self, inputs: Any, wanted: Sequence[str]) -> list[Tensor]:
        if unknown := [name for name in wanted if name not in self._values]:
            raise InputError(f"the model has no value named {unknown[0]!r}")
        feed = by_name(inputs, self.ports, self.input_names)
        scope = {self._values[name]: self._entered(self.ports[name], x) for name, x in feed.items()}
        return self._computed([self._values[name] for name in wanted], scope)

    def _entered(self, port: Port, given: Any) -> Tensor:
        """Through a tape node of its own, which tells an export the input's name, type and dynamic axes."""
        if not isinstance(given, Tensor):
            accepted = port.accept(given)
            return as_tensor(accepted) if isinstance(accepted, np.ndarray) else constant(accepted)
        dtype = getattr(port.accept(given.data), "dtype", None)
        x = call("Identity", given) if dtype is None or dtype == given.data.dtype else given.as_type(dtype)
        if x.creator is not None:
            x.creator.labels[0] = Label(port.name, port.shape, is_input=True)
        return x

    def _computed(self, wanted: Sequence[ir.Value], scope: dict[ir.Value, Tensor]) -> list[Tensor]:
        steps, needed = [], set(wanted)
        for node in reversed(self.graph):
            if not needed.isdisjoint(node.outputs):
                last_read_here = set(reads_of(node)) - needed
                needed |= last_read_here
                steps.append((node, last_read_here))
        stored = [x for x in self.graph.initializers.values() if x in needed and x not in scope]
        scope.update(self._constants(stored))
        for node, spent in reversed(steps):
            self._apply(node, scope)
            for position, y in enumerate(node.outputs):
                if y.name and y in scope and (tape_node := scope[y].creator) is not None:
                    tape_node.labels[position] = Label(y.name, self._declared.get(y.name))
            for value in spent:
                del scope[value]
        return [scope[value] for value in wanted]

    def _apply(self, node: ir.Node, scope: dict[ir.Value, Tensor]) -> None:
        if (
            self._follows_mode
            and Mode.training
            and recording.get()
            and (y := self._as_layer(node, scope)) is not None
        ):
            scope[node.outputs[0]] = y
            return
        if node not in self.quantizers:
            TapeInterpreter().step(node, scope)
            return
        op, attributes = find(node.op_type), attributes_of(node)
        x, *others = (None if value is None else scope[value] for value in node.inputs)
        with error_context(node):
            has_bias = bool(node.inputs[2:]) and self.roles.is_float(node.inputs[2])
            axes = weight_axes(node)
            x, w, b = self.quantizers[node](x, others[0], others[1] if has_bias else None, axes)
            others = [w, b] if has_bias else [w, *others[1:]]
            [scope[node.outputs[0]]] = apply(op, [x, *others], attributes)

    def _as_layer(self, node: ir.Node, scope: Mapping[ir.Value, Tensor]) -> Tensor | None:
        """The training form of a node that was written for inference, if it has one that applies."""
        if node.op_type not in ("BatchNormalization", "Dropout") or any(
            y.uses() or y.is_graph_output() for y in node.outputs[1:]
        ):
            return None
        x, *others = (scope[value] for value in node.inputs if value is not None)
        if node.op_type == "Dropout":
            ratio = 0.5 if not node.inputs[1:] or node.inputs[1] is None else float(others[0])
            is_decided = bool(node.inputs[2:]) and node.inputs[2] is not None
            return None if is_decided or not x.requires_grad else dropout(x, ratio=ratio)
        scale, bias, mean, variance = others
        attributes = find(node.op_type).form.defaults | attributes_of(node)
        moves = all(
            self.tensors.get(str(s.name)) is s and s.name not in self.frozen for s in (mean, variance)
        )
        if attributes["training_mode"] or not (moves and scale.requires_grad):
            return None
        with error_context(node):
            return batchnorm_2d(
                BatchNormHandle(1 - attributes["momentum"]),
                x,
                scale,
                bias,
                mean,
                variance,
                attributes["epsilon"],
            )
