"""Export: write down what a forward pass did."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import onnx
import onnx_ir as ir

from sonnx_q.eager.custom import custom
from sonnx_q.eager.tape import Output, TapeNode
from sonnx_q.eager.tensor import Tensor
from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.export.fused import fused_node, is_marker
from sonnx_q.export.graph import DynamicAxes, model_from_tape
from sonnx_q.export.trace import Trace, reads_of, sources_of
from sonnx_q.export.whole import whole_file
from sonnx_q.export.writer import Claim, Writer, role_of
from sonnx_q.graph.repair import newest_opset
from sonnx_q.graph.save import to_proto
from sonnx_q.sonnx import bridge


def to_onnx(
    inputs: Sequence[Tensor],
    y: Sequence[Tensor],
    model_name: str = "sonnx",
    dynamic_axes: DynamicAxes | None = None,
    opset: int | None = None,
    decompose: bool = False,
) -> onnx.ModelProto:
    """Export a forward pass that has already run, with the present values of its parameters.

    An imported file keeps its opset, names and metadata. See docs/export.md.

    Args:
        inputs: The very Tensors that the pass read. Any other leaf becomes an initializer.
        y: Its results.
        model_name: The graph's name.
        dynamic_axes: For an input or output, or its name: `{axis: symbol}`, or a list of axes.
        opset: By default the lowest from 21 up that holds the graph.
        decompose: Write an imported file's fused operators as standard ones.

    Raises:
        InputError: If `opset` is too low, or the pass has baked in the size of a dynamic axis.
        UnsupportedError: If the pass ran an `autograd.Operator` of the program's own.

    Example:
        >>> exported = sonnx_q.to_onnx([m], [layer.Linear(5)(m)], dynamic_axes={m: {0: "batch"}})
        >>> sonnx_q.prepare(exported).outputs[0].shape
        ('batch', 5)
    """
    # SINGA programs list Clip's bounds and Reshape's shape among the inputs. They are constants.
    starts, ends = [x for x in _listed(inputs) if not isinstance(x, int | float | tuple)], _listed(y)
    if not ends:
        raise InputError("there is no output to export")
    axes = dict(dynamic_axes or {})
    if all(map(bridge.is_singa_tensor, starts + ends)):
        copies = bridge.replay_singa_graph(starts, ends)
        by_id = {id(old): new for old, new in zip(starts + ends, copies, strict=True)}
        starts, ends = copies[: len(starts)], copies[len(starts) :]
        axes = {by_id.get(id(key), key): value for key, value in axes.items()}
    for x in starts + ends:
        if not isinstance(x, Tensor):
            raise InputError(f"to_onnx expects the Tensors of a forward pass, not {type(x).__name__}")
    if not axes and not decompose and (whole := whole_file(starts, ends, opset)) is not None:
        whole.graph.name = whole.graph.name if model_name == "sonnx" else model_name
        with suppress(InvalidModelError):  # it broke a rule that the tape's own nodes keep
            return to_proto(whole)
    model = model_from_tape(starts, ends, model_name, axes, opset, decompose)
    while True:
        try:
            return to_proto(model)
        except InvalidModelError:  # an operator may have gained ranks, which no schema lists
            if opset is not None or model.opset_imports[""] == newest_opset(""):
                raise
            model.opset_imports[""] += 1


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]


class SingaFrontend:
    """SINGA's exporter. An `op` is a Tensor's `creator`.

    Example:
        >>> [node] = sonnx.SingaFrontend.singa_op_to_onnx_node(autograd.relu(m).creator)
        >>> node.op_type
        'Relu'
    """

    @classmethod
    def singa_to_onnx_model(
        cls, inputs: Sequence[Tensor], y: Sequence[Tensor], model_name: str = "sonnx", **options: Any
    ) -> onnx.ModelProto:
        """`to_onnx(inputs, y, model_name, **options)`."""
        return to_onnx(inputs, y, model_name, **options)

    @classmethod
    def singa_to_onnx_graph(
        cls, inputs: Sequence[Tensor], y: Sequence[Tensor], model_name: str = "sonnx", **options: Any
    ) -> onnx.GraphProto:
        """The graph of `to_onnx(inputs, y, model_name, **options)`."""
        return to_onnx(inputs, y, model_name, **options).graph

    @classmethod
    def singa_op_to_onnx_node(cls, op: TapeNode, op_t: Tensor | None = None) -> list[onnx.NodeProto]:
        """The nodes for `op`, whose constants are named as by `handle_special_ops`. `op_t` is not used."""
        return [
            ir.serde.serialize_node(fused_node(x) if is_marker(x) else x) for x in _written_alone(op).nodes
        ]

    @classmethod
    def handle_special_ops(
        cls, op: TapeNode, X: list[onnx.ValueInfoProto], W: list[onnx.TensorProto]
    ) -> None:
        """Append the constant operands of `op`, such as Reshape's shape, to `W`, and their types to `X`."""
        for value in _written_alone(op).constants:
            assert value.const_value is not None
            W.append(ir.serde.serialize_tensor(value.const_value))
            X.append(ir.serde.serialize_value(value))


def _written_alone(tape_node: TapeNode) -> Writer:
    if not isinstance(tape_node, TapeNode):
        raise InputError(f"expected the `creator` of a computed Tensor, not {type(tape_node).__name__}")
    writer = Writer(
        Trace([], [])
        if tape_node.op.domain and tape_node.op is not custom
        else Trace(reads_of(tape_node), [Output(tape_node, 0)])
    )
    for position, x in enumerate([*sources_of(tape_node), *tape_node.captured.values()]):
        role = f"{tape_node.name}:{role_of(tape_node.op, position)}"
        if isinstance(x, Output):
            writer.values[x] = writer.claim(ir.Value(), x.node.output_name(x.position), Claim.INTERFACE)
        elif x is not None and position and not (x.requires_grad or x.stores_grad):
            writer.values[x] = writer.leaf(x.data, role)
        elif x is not None:
            writer.values[x] = writer.claim(ir.Value(), x.name or role, Claim.MADE_UP)
    writer.write(tape_node, tape_node.name)
    writer.claim(writer.values[Output(tape_node, 0)], tape_node.output_name(0), Claim.INTERFACE)
    writer.settle_names()
    return writer
