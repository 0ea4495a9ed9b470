"""Fused operators of an imported file: mark where each was decomposed, and put it back in an export."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from sonnx_q.export.opset import opset_of
from sonnx_q.formats.dtypes import Array
from sonnx_q.formats.packing import is_packed, pack_codes, unpack_codes
from sonnx_q.graph.builder import Inserter
from sonnx_q.graph.edit import Names, discard
from sonnx_q.graph.nodes import attributes_of, make_attributes, nodes_of
from sonnx_q.ops.contrib.fused_marker import fused
from sonnx_q.ops.registry import INTERNAL
from sonnx_q.passes.constants import Constants


def is_marker(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (fused.domain, fused.name)


def mark(
    node: onnx.NodeProto,
    inputs: Sequence[ir.Value | None],
    results: Sequence[ir.Value],
    parts: Sequence[ir.Node],
    unpacked: Mapping[int, ir.Value],
) -> ir.Node:
    """Put a marker behind `parts`, the decomposition of `node` in order. It takes over the results."""
    outputs = [ir.Value(name=y.name, type=y.type, shape=y.shape) for y in results]
    for result, output in zip(results, outputs, strict=True):
        inside = [use for use in result.uses() if use.node in parts]
        result.replace_all_uses_with(output, replace_graph_outputs=True)
        for reader, position in inside:
            reader.replace_input_with(position, result)
        result.name = f"{result.name}~decomposed"
    attributes = {"node": np.frombuffer(node.SerializeToString(), np.uint8), "packed": tuple(unpacked)}
    operands = [*results, *inputs, *unpacked.values()]
    marker = ir.Node(
        fused.domain, fused.name, operands, make_attributes(attributes), outputs=outputs, name=node.name
    )
    parts[-1].append(marker)
    return marker


def fused_node(marker: ir.Node) -> ir.Node:
    """The node that a marker stands for, with outputs that are typed and named like the marker's."""
    proto = onnx.NodeProto.FromString(attributes_of(marker)["node"].tobytes())
    given = (ir.Value(name=y.name, type=y.type, shape=y.shape) for y in marker.outputs)
    return ir.Node(
        proto.domain,
        proto.op_type,
        marker.inputs[len(marker.outputs) :][: len(proto.input)],
        map(ir.serde.deserialize_attribute, proto.attribute),
        outputs=[next(given) if name else ir.Value(name="") for name in proto.output],
        name=marker.name,
    )


def restore(graph: ir.Graph, opset: int | None, lowest: int, decompose: bool) -> None:
    """Leave no marker: keep its node or, if asked or if `opset` does not have that, its decomposition."""
    names, constants = Names(graph), Constants()
    for marker in filter(is_marker, nodes_of(graph)):
        if marker.graph is None:  # only a decomposition that is gone read it
            continue
        node = fused_node(marker)
        needed = 0 if node.domain else opset_of(node, lowest)
        if decompose or needed is None or (opset is not None and needed > opset):
            node.resize_inputs(0)
            dissolve(marker)
            continue
        node.name = names.node(name) if (name := _name_for(marker, node)) != marker.name else name
        marker.graph.insert_before(marker, node)
        packed, changed = attributes_of(marker).get("packed", ()), {}
        for position, codes in zip(packed, marker.inputs[len(marker.inputs) - len(packed) :], strict=True):
            octets = node.inputs[position]
            assert octets is not None
            assert codes is not None
            if (array := repacked(constants.array(octets), constants.array(codes))) is not None:
                changed[octets] = Inserter(node, names, str(octets.name), home=graph).constant(array)
                node.replace_input_with(position, changed[octets])
        _remove(marker, [y for y in node.outputs if y.name])
        for old, new in changed.items():
            if old.name not in graph.initializers:
                new.name = old.name
    _make_checks_standard(graph)


def _name_for(marker: ir.Node, node: ir.Node) -> str:
    """The file's, if it gave one."""
    return re.sub(f"^{fused.name}#", f"{node.op_type}#", str(marker.name))


def _make_checks_standard(graph: ir.Graph) -> None:
    """In a file, a decomposition's check is a Gather that fails in the same runs, without the message."""
    for node in nodes_of(graph):
        if (node.domain, node.op_type) == (INTERNAL, "Require"):
            node.domain, node.op_type = "", "Gather"
            node.attributes.clear()


def dissolve(marker: ir.Node) -> None:
    """Leave the decomposition alone in a marker's place."""
    assert marker.graph is not None
    results = []
    for y, result in zip(marker.outputs, marker.inputs, strict=False):
        assert result is not None
        if (
            result.producer() is None
            or result.graph is not marker.graph
            or result.is_graph_output()
            or result in results
        ):
            marker.graph.insert_before(
                marker, copy := ir.Node("", "Identity", [result], name=f"{y.name}_Identity")
            )
            [result] = copy.outputs
        result.name, result.type, result.shape = y.name, y.type, y.shape
        results.append(result)
    _remove(marker, results)


def _remove(marker: ir.Node, results: Sequence[ir.Value]) -> None:
    for y, result in zip(marker.outputs, results, strict=True):
        y.replace_all_uses_with(result, replace_graph_outputs=True)
    discard(marker.outputs[0])


def repacked(octets: Array, codes: Array) -> Array | None:
    """The bytes with these codes in them, or None if they hold them already. Rows keep their padding."""
    flat, rows = octets.reshape(-1), codes.size // codes.shape[-1]
    if is_packed(codes.dtype):
        per_byte = 8 // ir.DataType.from_numpy(codes.dtype).bitwidth
        padded = unpack_codes(flat, codes.dtype, (rows, flat.size * per_byte // rows)).copy()
    else:
        padded = flat.reshape(rows, -1).copy()
    padded.view(np.uint8)[:, : codes.shape[-1]] = codes.reshape(rows, -1).view(np.uint8)
    packed = (pack_codes(padded) if is_packed(codes.dtype) else padded).reshape(octets.shape)
    return None if np.array_equal(packed, octets) else packed
