"""Put a whole model together from the tape."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from sonnx_q.eager.tape import ArrayType, Origin, Output, TapeNode
from sonnx_q.eager.tensor import Tensor
from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.export.axes import check_axes_are_free, infer_all, output_shape, traced_type
from sonnx_q.export.composites import decompose_composites
from sonnx_q.export.fused import restore
from sonnx_q.export.opset import lowest_for, opsets_for
from sonnx_q.export.packed import unpack_layers
from sonnx_q.export.trace import Trace, reads_of
from sonnx_q.export.whole import label_of
from sonnx_q.export.writer import Claim, Writer
from sonnx_q.formats.dtypes import onnx_type
from sonnx_q.graph.nodes import tensor_of
from sonnx_q.graph.schemas import schema_of

DynamicAxes: TypeAlias = Mapping[Any, Mapping[int, str] | Sequence[int]]


def _is_port(tape_node: TapeNode) -> bool:
    """Whether a tape node only hands a value to an imported graph, in the type that the graph declares."""
    return 0 in tape_node.labels and tape_node.labels[0].is_input


def _is_statistic(x: Tensor, tape_node: TapeNode) -> bool:
    return (
        tape_node.op.name == "BatchNormalization"
        and all(source is not x for source in tape_node.sources[:3])
        and x.creator is None
    )


class _Export:
    def __init__(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], dynamic_axes: DynamicAxes
    ) -> None:
        self.unused_axes = dict(dynamic_axes)
        self.trace = Trace([x.origin() for x in inputs], [y.origin() for y in outputs])
        if len(self.trace.inputs) < len(inputs):
            raise InputError("the same tensor is listed twice as an input")
        if inputs and not any(self.trace.varies(y.origin()) for y in outputs):
            raise InputError(
                "no output was computed from these inputs: pass the very Tensors of a forward pass, "
                "and run it outside no_record()"
            )
        self.writer = Writer(self.trace)
        self.readers: dict[Origin, list[TapeNode]] = {origin: [] for origin in self.trace.inputs}
        for tape_node in self.trace.tape_nodes:
            for origin in reads_of(tape_node):
                self.readers.get(origin, []).append(tape_node)
        self.traced: dict[ir.Value, tuple[int, ...]] = {}
        self.interface: dict[str, ir.Value] = {}
        self.keeps_declarations = True

    def _enter(self, value: ir.Value, name: str) -> ir.Value:
        if self.interface.setdefault(name, value) is not value:
            raise InputError(f"two of the inputs and outputs are named {name!r}")
        return self.writer.claim(value, name, Claim.INTERFACE)

    def _free(self, name: str) -> str:
        """A name that the caller did not choose gives way."""
        return name if name not in self.interface else self._free(f"{name}_{len(self.interface)}")

    def _named_axes(self, x: Tensor, name: str) -> dict[int, str]:
        given = self.unused_axes.pop(x, None) or self.unused_axes.pop(name, ())
        pairs = given.items() if isinstance(given, Mapping) else [(axis, f"{name}_{axis}") for axis in given]
        for axis, _ in pairs:
            if not isinstance(axis, int) or not -x.ndim() <= axis < x.ndim():
                raise InputError(f"dynamic_axes names axis {axis!r} of {name!r}, which has shape {x.shape}")
        return {axis % x.ndim(): str(symbol) for axis, symbol in pairs}

    def add_input(self, x: Tensor, default_name: str) -> ir.Value:
        readers = self.readers[x.origin()]
        ports = [tape_node for tape_node in readers if _is_port(tape_node)]
        label = ports[0].labels[0] if ports else None
        name = x.name or self._free(label.name if label else default_name)
        sizes: list[Any] = list(x.shape if label is None or label.shape is None else label.shape)
        for axis, symbol in self._named_axes(x, name).items():
            self.keeps_declarations &= not isinstance(sizes[axis], int)
            sizes[axis] = symbol
        # from_numpy narrows int64; what only an imported graph reads keeps the type that the graph declares.
        types = {
            tape_node.types[0] if _is_port(tape_node) else traced_type(x.origin()) for tape_node in readers
        }
        kind = (types.pop() if len(types) == 1 else None) or ArrayType(x.data.dtype, x.shape)
        value = self._enter(ir.Value(type=ir.TensorType(onnx_type(kind.dtype)), shape=ir.Shape(sizes)), name)
        # SINGA programs list running statistics among the inputs, but never feed them.
        if readers and all(_is_statistic(x, tape_node) for tape_node in readers):
            value.const_value = tensor_of(x.data)
            self.writer.constants.append(value)
        self.traced[value], self.writer.values[x.origin()] = x.shape, value
        self.writer.values.update(
            {Output(tape_node, 0): value for tape_node in ports if tape_node.types[0] == kind}
        )
        return value

    def add_nodes(self) -> None:
        for tape_node in self.trace.tape_nodes:
            if _is_port(tape_node):
                self.keeps_declarations &= tape_node.sources[0] in self.trace.inputs
            if tape_node.op.name == "Identity" and (source := tape_node.sources[0]) is not None:
                self.writer.values[Output(tape_node, 0)] = self.writer.read(source, "constant")
            elif not (_is_port(tape_node) and Output(tape_node, 0) in self.writer.values):
                self.writer.write(tape_node)

    def add_output(self, y: Tensor, default_name: str) -> ir.Value:
        value, label = self.writer.read(y.origin(), "constant"), label_of(y)
        is_leaf = value.producer() is None
        if is_leaf or self.interface.get(str(value.name)) is value:
            value = self.writer("Identity", value)
        if y.name and not is_leaf and y.name not in self.interface:
            return self._enter(value, y.name)
        return self._enter(value, self._free(label.name if label else default_name))

    def declare(self, graph: ir.Graph, outputs: Sequence[Tensor]) -> None:
        check_axes_are_free(graph, self.writer.tape_nodes, self.traced)
        for node, fault in infer_all(graph, self.writer.tape_nodes):
            if fault is not None:
                raise InvalidModelError(f"{node.name} has no valid form in ONNX: {fault}")
        symbols = {n.value for x in graph.inputs for n in x.shape or () if isinstance(n, ir.SymbolicDim)}
        for value, y in zip(graph.outputs, outputs, strict=True):
            if traced_type(y.origin()) is not None:
                label = label_of(y)
                declared = label.shape if label and self.keeps_declarations else None
                named = self._named_axes(y, str(value.name))
                value.shape = output_shape(value, y.ndim(), symbols, declared, named)
        if self.unused_axes:
            stray = next(iter(self.unused_axes))
            shown = "a Tensor that is no input or output" if isinstance(stray, Tensor) else repr(stray)
            raise InputError(f"dynamic_axes names {shown}; there are {', '.join(self.interface)}")


def model_from_tape(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    name: str,
    dynamic_axes: DynamicAxes,
    opset: int | None,
    decompose: bool,
) -> ir.Model:
    export = _Export(inputs, outputs, dynamic_axes)
    starts = [export.add_input(x, f"input_{i}" if len(inputs) > 1 else "input") for i, x in enumerate(inputs)]
    export.add_nodes()
    ends = [
        export.add_output(y, f"output_{i}" if len(outputs) > 1 else "output") for i, y in enumerate(outputs)
    ]
    writer = export.writer
    writer.settle_names()
    graph = ir.Graph(starts, ends, nodes=writer.nodes, initializers=writer.constants, name=name)
    export.declare(graph, outputs)
    runs = [x.run for node in export.trace.tape_nodes for x in node.labels.values() if x.run is not None]
    lowest = lowest_for({run.opset for run in runs if run.opset}, opset)
    restore(graph, opset if isinstance(opset, int) else None, lowest, decompose)
    decompose_composites(graph)
    unpack_layers(graph, decompose)
    graph.opset_imports.update(opsets_for(graph, opset, lowest))
    for node in graph:
        is_inferred = not node.domain and schema_of(node.op_type, graph.opset_imports[""]) is not None
        for value in node.outputs:
            if not value.is_graph_output():  # inference has its own symbols, which mean nothing to others
                value.type, value.shape = None if is_inferred else value.type, None
    metadata = {
        key: text for run in {id(run): run for run in runs}.values() for key, text in run.metadata.items()
    }
    return ir.Model(graph, ir_version=0, producer_name="sonnx_q", metadata_props=metadata)
