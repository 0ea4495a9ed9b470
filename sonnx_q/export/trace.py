"""The part of the tape that lies between some inputs and some outputs."""

from collections.abc import Iterable, Sequence
from typing import Any

from sonnx_q.eager.custom import custom
from sonnx_q.eager.tape import Origin, Output, TapeNode
from sonnx_q.errors import UnsupportedError
from sonnx_q.ops import training_losses
from sonnx_q.ops.contrib.fake_quantize import DOMAIN
from sonnx_q.ops.contrib.fused_marker import fused
from sonnx_q.ops.contrib.packed_layer import packed_layer


def sources_of(tape_node: TapeNode) -> "list[Origin | None]":
    return (
        tape_node.sources
        if tape_node.inference_form is None
        else tape_node.sources[: tape_node.inference_form.input_count]
    )


def reads_of(tape_node: TapeNode) -> "list[Origin]":
    return [x for x in sources_of(tape_node) if x is not None] + list(tape_node.captured.values())


class Trace:
    """Tape nodes in the order in which they ran. Every walk is a loop, so depth is no limit."""

    def __init__(self, inputs: "Iterable[Origin]", outputs: "Sequence[Origin]") -> None:
        self.inputs = set(inputs)
        self._varying: set[TapeNode] = set()
        for tape_node in self._tape_nodes_behind(outputs, through_codes=True):
            if tape_node.op is custom:
                name = type(tape_node.attributes["operation"]).__name__
                raise UnsupportedError(f"{name} has its own forward; to export it, use autograd's functions")
            if tape_node.op.domain == training_losses.DOMAIN:
                raise UnsupportedError(
                    f"ONNX has no {tape_node.op.name}; export the model's outputs, not this loss"
                )
            if tape_node.op.random or any(map(self.varies, reads_of(tape_node))):
                self._varying.add(tape_node)
        self.tape_nodes = self._tape_nodes_behind(outputs, through_codes=False)

    def varies(self, origin: Origin) -> bool:
        """Whether a value may differ from run to run."""
        return origin in self.inputs or (isinstance(origin, Output) and origin.node in self._varying)

    def is_stored(self, tape_node: TapeNode) -> bool:
        """Whether it rounds a weight, so that the file holds the codes and not what they came from."""
        if tape_node.op.domain != DOMAIN or tape_node.op in (fused, packed_layer):
            return tape_node.op.name == "QuantizeLinear" and tape_node not in self._varying
        if tape_node in self._varying:
            raise UnsupportedError("a quantized weight depends on an input, so it has no codes to store")
        return True

    def present_value(self, origin: "Origin | None") -> Any:
        """What a value that does not vary would be now, after whatever training has done to the leaves."""
        results: dict[TapeNode, list[Any]] = {}

        def value(x: "Origin | None") -> Any:
            if isinstance(x, Output):
                return results[x.node][x.position]
            return None if x is None else x.data

        for tape_node in self._tape_nodes_behind([] if origin is None else [origin], through_codes=True):
            results[tape_node] = tape_node.op.compute(
                [*map(value, tape_node.sources)], tape_node.attributes, len(tape_node.types)
            )
        return value(origin)

    def _tape_nodes_behind(self, ends: "Sequence[Origin]", *, through_codes: bool) -> list[TapeNode]:
        found: set[TapeNode] = set()
        waiting = list(ends)
        while waiting:
            origin = waiting.pop()
            if isinstance(origin, Output) and origin not in self.inputs and origin.node not in found:
                tape_node = origin.node
                found.add(tape_node)
                if through_codes or not self.is_stored(tape_node):
                    waiting += reads_of(tape_node)
        return sorted(found, key=lambda tape_node: tape_node.serial)
