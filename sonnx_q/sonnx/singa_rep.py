"""A prepared model, with the interfaces that SINGA 3.0 and its later releases give one."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.backend.base
import onnx_ir as ir
from onnx import helper, numpy_helper

from sonnx_q.eager.tape import no_record
from sonnx_q.eager.tensor import Tensor, array_from, as_tensor
from sonnx_q.errors import InputError
from sonnx_q.finetune.imported import ImportedGraph
from sonnx_q.graph.source import Source
from sonnx_q.runtime.feeds import by_name
from sonnx_q.sonnx import bridge
from sonnx_q.sonnx.nodes import NodeOperator, OnnxNode, model_of_nodes
from sonnx_q.sonnx.rep import Rep


class SingaOps(NamedTuple):
    """One node of a `SingaRep`, as in SINGA 3.0.

    Attributes:
        name: The node's.
        op: The node.
        handle: None. Any other would be passed to `forward` first.
        forward: From the node's inputs to a tuple of its outputs.

    Example:
        >>> [each.op.op_type for each in sonnx.prepare("model.onnx").singa_ops]
        ['MatMul', 'Add', 'Relu', 'MatMul', 'Add']
    """

    name: str
    op: OnnxNode
    handle: Any
    forward: Callable[..., Any]


class Declaration(NamedTuple):
    """An input or an output of a `SingaRep`.

    Attributes:
        name: Its name in the graph.
        dtype: ONNX's code.
        shape: An open size is its name, or None.

    Example:
        >>> sonnx.prepare("model.onnx").inputs
        [Declaration(name='x', dtype=1, shape=['batch', 32])]
    """

    name: str
    dtype: int
    shape: list[int | str | None] | None


def _declaration(value: ir.Value) -> Declaration:
    sizes = None if value.shape is None else [n if isinstance(n, int) else n.value for n in value.shape]
    return Declaration(str(value.name), int(value.dtype or 0), sizes)


class SingaRep(onnx.backend.base.BackendRep):
    """A prepared model, with the interfaces of SINGA 3.0 and of its later releases.

    Arrays run on the native plan until the weights have been handed out. Tensors run on the tape.
    The later form, `SingaRep(params, inputs, outputs, layers, device)`, is accepted too.

    Args:
        model: A path or a ModelProto.
        weights: Replace some of the model's, by name.
        singa_ops: Are run in place of its nodes.
        keep_initializers_as_inputs: Not used.
        device: Not used.

    Attributes:
        inputs: A `Declaration` for each input that a run needs.
        outputs: One for each output.

    Example:
        >>> rep = sonnx.prepare("model.onnx")
        >>> [features] = rep.run([Tensor(data=x)], last_layers=-2)
        >>> features.shape
        (2, 32)
    """

    def __init__(
        self,
        model: Any,
        weights: Any = None,
        singa_ops: Any = None,
        keep_initializers_as_inputs: Any = True,
        device: Any = None,
    ) -> None:
        if isinstance(model, Mapping):
            model = _model_of_layers(model, weights, singa_ops, keep_initializers_as_inputs)
            weights = singa_ops = None
        self._source = Source(model)
        loaded = self._source.model()
        self._opset = loaded.opset_imports.get("", 11)
        self._results = [[str(y.name) for y in node.outputs if y.name] for node in loaded.graph]
        self._node_names = [node.name for node in loaded.graph]
        self.inputs = [_declaration(x) for x in loaded.graph.inputs if x.const_value is None]
        self.outputs = [_declaration(y) for y in loaded.graph.outputs]
        self._given_ops: Sequence[SingaOps] | None = singa_ops or None
        self._native: Rep | None = None
        self._may_have_changed = self._is_graph = False
        if weights or singa_ops:
            self.tensor_map.update({name: as_tensor(x) for name, x in (weights or {}).items()})

    def _compile(self, threads: int | None = None, precision: str = "exact") -> Rep:
        self._native = Rep(self._source, threads, precision)
        return self._native

    @cached_property
    def _imported(self) -> ImportedGraph:
        return ImportedGraph(self._source, follows_mode=True)

    @property
    def tensor_map(self) -> dict[str, Tensor]:
        """The weights. Set `requires_grad` and `stores_grad` on those to be trained."""
        self._may_have_changed = True
        return self._imported.tensors

    @property
    def states(self) -> dict[str, Any]:
        """The present values of the file's initializers."""
        return {name: self.tensor_map[name].data for name in self._imported.stored_names}

    @property
    def is_graph(self) -> bool:
        """Setting it makes every weight a parameter."""
        return self._is_graph

    @is_graph.setter
    def is_graph(self, value: bool) -> None:
        self._is_graph = bool(value)
        if value:
            self._may_have_changed = True
            self._imported.make_parameters()

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The model as it was loaded."""
        return ir.serde.serialize_model(self._source.model())

    @cached_property
    def layers(self) -> list[tuple[OnnxNode, NodeOperator]]:
        """Each node, with the `NodeOperator` that runs it."""
        nodes = [OnnxNode(ir.serde.serialize_node(node)) for node in self._source.model().graph]
        return [(node, NodeOperator(node, self._opset)) for node in nodes]

    @property
    def singa_ops(self) -> list[SingaOps]:
        """The same as `SingaOps`, or those that the rep was made with."""
        return list(self._given_ops or (SingaOps(node.name, node, None, call) for node, call in self.layers))

    def run(  # type: ignore[override]
        self,
        inputs: Any,
        *,
        last_layers: int | None = None,
        aux_output: Sequence[str] = (),
        all_outputs: bool = False,
        op_name: str | None = None,
    ) -> Any:
        """A list of the outputs: arrays for arrays, and Tensors for Tensors.

        Args:
            inputs: A list, or a dict by name.
            last_layers: k runs the first k nodes, and -k all but the last k. The last one's outputs are
                given.
            aux_output: Names of inner values to append.
            all_outputs: Give every node's outputs, in a dict.
            op_name: Give just the value, or the node's first output, of this name.

        Raises:
            InputError: If an input does not fit, a name is unknown, or `last_layers` is out of range.
        """
        wanted = self._wanted(last_layers, all_outputs, op_name)
        wanted += [aux_output] if isinstance(aux_output, str) else aux_output
        if isinstance(inputs, Mapping):
            given = list(inputs.values())
        else:
            given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        foreign, given = bridge.first_singa_tensor(given), list(map(bridge.unwrapped, given))
        feed = dict(zip(inputs, given, strict=True)) if isinstance(inputs, Mapping) else given
        if any(isinstance(x, Tensor) for x in given):
            results = self._on_tape(feed, wanted)
        else:
            results = self._on_arrays(feed, wanted)
        if foreign is not None:
            results = [bridge.singa_tensor(y, foreign) for y in results]
        if all_outputs:
            return OrderedDict(zip(wanted, results, strict=True))
        return results if op_name is None else results[0]

    def _wanted(self, last_layers: int | None, all_outputs: bool, op_name: str | None) -> list[str]:
        count = len(self._results)
        if last_layers is not None and not (last_layers and -count < last_layers <= count):
            raise InputError(f"last_layers={last_layers} is out of range for a model of {count} nodes")
        if all_outputs:
            return [name for names in self._results[:last_layers] for name in names]
        if op_name is not None:
            is_node = op_name in self._node_names and not any(op_name in names for names in self._results)
            return self._results[self._node_names.index(op_name)][:1] if is_node else [op_name]
        return [y.name for y in self.outputs] if last_layers is None else [*self._results[:last_layers][-1]]

    def _on_arrays(self, feed: Any, wanted: Sequence[str]) -> list[Any]:
        if not self._may_have_changed:
            return list((self._native or self._compile()).run(feed, wanted))
        with no_record():
            return [
                y.data.copy() if isinstance(y.data, np.ndarray) else y.data
                for y in self._on_tape(feed, wanted)
            ]

    def _on_tape(self, feed: Any, wanted: Sequence[str]) -> list[Any]:
        if self._given_ops is None:
            return self._imported.run(feed, wanted)
        named = by_name(feed, self._imported.ports, self._imported.input_names)
        scope = self.tensor_map | {name: as_tensor(x) for name, x in named.items()}
        try:
            for _, node, handle, forward in self._given_ops:
                xs = [scope[name] for name in node.inputs if name]
                ys = forward(*xs) if handle is None else forward(handle, *xs)
                scope.update(
                    zip(filter(None, node.outputs), [ys] if isinstance(ys, Tensor) else ys, strict=False)
                )
            return [scope[name] for name in wanted]
        except KeyError as error:
            raise InputError(f"none of the weights, inputs and singa_ops gives {error}") from error


def _model_of_layers(
    params: Mapping[str, Any], inputs: Any, outputs: Any, layers: Sequence[tuple[OnnxNode, NodeOperator]]
) -> onnx.ModelProto:
    declared = [helper.make_tensor_value_info(*x) for x in inputs]
    nodes, opsets = [node.to_proto() for node, _ in layers], {"": layers[0][1].opset}
    model = model_of_nodes(nodes, declared, [y[0] for y in outputs], opsets)
    model.graph.initializer.extend(numpy_helper.from_array(array_from(x), name) for name, x in params.items())
    return model
