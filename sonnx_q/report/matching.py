"""Which value of a changed model stands for which of the original. Tools keep names, with a few habits."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array, DType
from sonnx_q.formats.linear import dequantize, quantize
from sonnx_q.graph.nodes import reads_of, subgraphs_of
from sonnx_q.graph.quantized import QuantizedTensor
from sonnx_q.ops.registry import weight_axes
from sonnx_q.passes.bias import bias_slot
from sonnx_q.passes.constants import Constants

RECORD = "sonnx_q.quantize"
"""The key in a model's metadata under which `quantize` says what it did, in JSON."""
FACTORS = "sonnx_q.equalized"
"""The key for a JSON list of [names of values, steps]: their channels were multiplied by 2^(step / 4).

Each step is a byte in hex. The values are the original's of the same names, without `EQUALIZED`.
"""
EQUALIZED, SMOOTHED = "_equalized", "_smoothed"
STEPS_AN_OCTAVE = 4
_SATURATING = ("Relu", "Clip")


def match_ports(original: list[str], changed: list[str], what: str) -> dict[str, str]:
    """The original's name for each of the changed model's inputs or outputs: the same, or by position."""
    if {*original} <= {*changed} or (what == "inputs" and {*changed} <= {*original}):
        return {name: name for name in changed if name in original}
    if len(original) != len(changed):
        raise InputError(
            f"the models' {what} do not correspond: {', '.join(original)} against {', '.join(changed)}"
        )
    renamed = iter(name for name in original if name not in changed)
    return {name: name if name in original else next(renamed) for name in changed}


def match_bodies(
    as_written: ir.Graph, before: ir.Graph, after: ir.Graph
) -> Iterator[tuple[ir.Node, ir.Graph, ir.Graph, ir.Graph]]:
    """A node of the first graph, and one of its subgraphs as each graph has it.

    Nodes correspond by the name of their first output, or else by their own.
    """
    for node in (node for node in as_written if any(subgraphs_of(node))):
        old, new = _counterpart(node, before), _counterpart(node, after)
        if old is None or new is None:
            continue
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.GRAPH and name in old.attributes and name in new.attributes:
                bodies = (
                    attribute.as_graph(),
                    old.attributes[name].as_graph(),
                    new.attributes[name].as_graph(),
                )
                if len({len(body.inputs) for body in bodies}) == 1:
                    yield node, *bodies


def _counterpart(node: ir.Node, graph: ir.Graph) -> ir.Node | None:
    alike = [other for other in graph if other.op_type == node.op_type]
    by_output = [other for other in alike if other.outputs[0].name == node.outputs[0].name]
    return next(iter(by_output or [other for other in alike if other.name == node.name]), None)


@dataclass(frozen=True)
class Codes:
    """How a quantized value of the changed model holds a float value of the original."""

    scale: Array
    zero_point: Array | None = None

    def decode(self, codes: Array) -> Array:
        return dequantize(codes, self.scale, self.zero_point)

    def encode(self, x: Array, dtype: DType) -> Array:
        return quantize(x, self.scale, self.zero_point, dtype)


def match_values(
    producers: Mapping[str, ir.Node], changed: ir.Graph, constants: Constants
) -> tuple[dict[ir.Value, str], dict[ir.Value, Codes]]:
    """The original's name for values of `changed`, and which of those are codes.

    `producers` has the original's nodes by the names of their outputs.
    """
    by_name = {str(y.name): y for node in changed for y in node.outputs if y.name in producers}
    names = {str(y.name).removesuffix("_quantized") for node in changed for y in node.outputs}
    coded = {}
    for node in changed:
        if (codes := _codes_of(node, constants)) is None or (x := node.inputs[0]) is None:
            continue
        y = node.outputs[0]
        if node.op_type == "QuantizeLinear" and _lost_its_activation(x, producers):
            by_name[str(x.name)], coded[y] = y, codes
        elif (name := str(y.name).removesuffix("_quantized")) in producers and name not in by_name:
            # A DequantizeLinear may carry the name of the activation that these codes absorbed.
            wide = {
                reader.outputs[0].name for reader in y.consumers() if reader.op_type == "DequantizeLinear"
            }
            by_name[_past_dropped_activation(producers[name], names - wide) or name], coded[y] = y, codes
    return {y: name for name, y in by_name.items()}, coded


def _codes_of(node: ir.Node, constants: Constants) -> Codes | None:
    tensor = QuantizedTensor.written_by(node)
    if tensor is None or tensor.per_tensor(constants) is None:
        return None
    return Codes(*(constants.array(x).reshape(()) for x in tensor.parameters))


def _lost_its_activation(x: ir.Value, producers: Mapping[str, ir.Node]) -> bool:
    """Whether a Relu or Clip was dropped, because the QuantizeLinear behind it saturates in the same way."""
    before, now = producers.get(str(x.name)), x.producer()
    if before is None or now is None:
        return False
    return before.op_type in _SATURATING and now.op_type != before.op_type


def _past_dropped_activation(node: ir.Node, names: Collection[str]) -> str | None:
    readers = node.outputs[0].consumers()
    if len(readers) == 1 and readers[0].op_type in _SATURATING and readers[0].outputs[0].name not in names:
        return readers[0].outputs[0].name
    return None


def has_corrected_biases(model: ir.Model) -> bool:
    try:
        return "bias_correction" in json.loads(model.metadata_props[RECORD])["algorithm"].split("+")
    except (LookupError, ValueError, TypeError, AttributeError):  # there is no record, or it is another's
        return False


def channel_factors(model: ir.Model) -> dict[str, Array]:
    """By the name of a value: what its axis 1 has been multiplied by."""
    try:
        return {
            name: np.exp2(np.frombuffer(bytes.fromhex(steps), np.uint8) / STEPS_AN_OCTAVE, dtype=np.float32)
            for names, steps in json.loads(model.metadata_props.get(FACTORS, "[]"))
            for name in names
        }
    except (ValueError, TypeError):  # it is another's
        return {}


def before_biases(graph: ir.Graph, constants: Constants) -> set[ir.Value]:
    """The results of MatMul nodes to which a bias is then added."""
    return {node.outputs[0] for node in graph if node.op_type == "MatMul" and bias_slot(node, constants)}


def layer_behind(node: ir.Node, matched: Collection[str]) -> ir.Node:
    """The node that speaks for a matched value: the product that was fused into it, if there is one."""
    nodes = [node]
    for each in nodes:
        if weight_axes(each) is not None:
            return each
        producers = [x.producer() for x in reads_of(each) if x.name not in matched]
        nodes += [producer for producer in producers if producer is not None and producer not in nodes]
    return nodes[1] if node.op_type in _SATURATING and len(nodes) > 1 else node


def next_matched(start: ir.Value, matched: Mapping[ir.Value, str]) -> set[str]:
    """The first matched values that a value is or leads to."""
    found, pending, seen = set(), [start], set()
    while pending:
        if (value := pending.pop()) in matched:
            found.add(matched[value])
        elif value not in seen:
            seen.add(value)
            pending += [y for reader in value.consumers() for y in reader.outputs]
    return found
