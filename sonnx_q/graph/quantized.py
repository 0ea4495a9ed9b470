"""Quantized tensors as a graph spells them: the one reader, and the one writer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32, Array, DType, onnx_type
from sonnx_q.formats.packing import is_packed, unpack_codes
from sonnx_q.formats.table import Encoded
from sonnx_q.graph.builder import NodeBuilder
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import fixed_shape
from sonnx_q.graph.weights import bytes_of


class ConstantSource(Protocol):
    """The analysis of constants, which lies in a higher layer."""

    def array(self, value: ir.Value) -> Array: ...

    def scalar(self, value: ir.Value | None) -> float | None: ...


class Spread(NamedTuple):
    """An array as its entries that differ: each stands for `spans` elements along each axis."""

    entries: Array
    spans: tuple[int, ...]

    def moved(self, moves: Sequence[ir.Node]) -> "Spread":
        entries, spans = self
        for node in moves:
            before, after = fixed_shape(node.inputs[0]) or (), fixed_shape(node.outputs[0]) or ()
            if node.op_type == "Transpose":
                order = node.attributes.get_ints("perm") or range(entries.ndim)[::-1]
                entries, spans = entries.transpose(order), tuple(spans[axis] for axis in order)
            elif before != after:
                for axis, size in enumerate(before):
                    if entries.shape[axis] != size:
                        entries = np.take(entries, np.arange(size) // spans[axis], axis)
                entries, spans = entries.reshape(after), (1,) * len(after)
        return Spread(entries, spans)


class _Positions(NamedTuple):
    """Where a node has the scale and the zero point of some codes, and the axis along which they vary."""

    scale: int
    zero_point: int
    axis: int


_READ = {
    ("DequantizeLinear", 0): _Positions(1, 2, 1),
    ("QLinearMatMul", 0): _Positions(1, 2, -2),
    ("QLinearMatMul", 3): _Positions(4, 5, -1),
    ("QLinearConv", 3): _Positions(4, 5, 0),
}
_WRITTEN = {
    "QuantizeLinear": _Positions(1, 2, 1),
    "QLinearMatMul": _Positions(6, 7, -2),
    "QLinearConv": _Positions(6, 7, 1),
}


@dataclass(frozen=True)
class QuantizedTensor:
    """Stands for (codes - zero_point) * scale, as `node` reads or writes the codes.

    With two levels of scales, `scale` is a quantized tensor itself.
    """

    node: ir.Node
    codes: ir.Value
    scale: ir.Value
    zero_point: ir.Value | None
    axis: int
    block_size: int = 0
    input_scale: ir.Value | None = None
    """For the bias of an integer product, whose scale is this times `scale`."""
    moves: tuple[ir.Node, ...] = ()
    """The nodes from `node` to the value that `from_graph` was asked about."""

    @classmethod
    def from_graph(
        cls, value: ir.Value | None, through: Callable[[ir.Node], bool] = lambda node: False
    ) -> "QuantizedTensor | None":
        """What a float value is dequantized from, if only nodes that `through` accepts lie between."""
        moves: list[ir.Node] = []
        while value is not None and (node := value.producer()) is not None:
            if node.op_type == "DequantizeLinear" and (found := cls.read_by(node, 0)):
                return replace(found, moves=tuple(reversed(moves)))
            if not through(node):
                break
            moves.append(node)
            value = node.inputs[0]
        return None

    @classmethod
    def read_by(cls, node: ir.Node, position: int) -> "QuantizedTensor | None":
        if (node.op_type, position) == ("QLinearConv", 8) and (filters := cls.read_by(node, 3)):
            return replace(filters, codes=operands(node, 9)[8], zero_point=None, input_scale=node.inputs[1])
        at = _READ.get((node.op_type, position))
        return None if at is None else cls._at(node, operands(node, position + 1)[position], at)

    @classmethod
    def written_by(cls, node: ir.Node) -> "QuantizedTensor | None":
        at = _WRITTEN.get(node.op_type)
        return None if at is None else cls._at(node, node.outputs[0], at)

    @classmethod
    def _at(cls, node: ir.Node, codes: ir.Value | None, at: _Positions) -> "QuantizedTensor | None":
        inputs = operands(node, at.zero_point + 1)
        if node.domain or codes is None or inputs[at.scale] is None:
            return None
        axis, block_size = node.attributes.get_int("axis", at.axis), node.attributes.get_int("block_size", 0)
        return cls(node, codes, inputs[at.scale], inputs[at.zero_point], axis, block_size)

    @property
    def parameters(self) -> list[ir.Value]:
        return [x for x in (self.scale, self.input_scale, self.zero_point) if x is not None]

    def per_tensor(self, constants: ConstantSource) -> tuple[float, float] | None:
        """The scale and the zero point, if they are one constant each."""
        scale = constants.scalar(self.scale)
        zero_point = 0 if self.zero_point is None else constants.scalar(self.zero_point)
        return None if scale is None or zero_point is None or self.block_size else (scale, zero_point)

    def read_codes(self, constants: ConstantSource) -> Array:
        """Constant codes, arranged as they are after the moves."""
        stored, dtype = self.codes.const_value, dtype_of(self.codes)
        if stored is not None and dtype is not None and is_packed(dtype):
            array = unpack_codes(bytes_of(stored), dtype, tuple(stored.shape.numpy()))
        else:
            array = constants.array(self.codes)
        return Spread(array, (1,) * array.ndim).moved(self.moves).entries

    def read_nibble_pairs(self) -> tuple[Array, int] | None:
        """Stored 4-bit codes after the moves, if they can stay two to a byte, and the axis of those two."""
        stored, shape = self.codes.const_value, fixed_shape(self.codes)
        if stored is None or not shape or shape[-1] % 2:
            return None
        pairs, axis = bytes_of(stored).reshape(*shape[:-1], -1), len(shape) - 1
        for node in self.moves:
            before, after = fixed_shape(node.inputs[0]), fixed_shape(node.outputs[0])
            if node.op_type == "Transpose":
                order = node.attributes.get_ints("perm") or range(pairs.ndim)[::-1]
                pairs, axis = pairs.transpose(order), [i % pairs.ndim for i in order].index(axis)
            elif before != after:
                if not after or after[-1] % 2 or axis != pairs.ndim - 1:
                    return None
                pairs, axis = pairs.reshape(*after[:-1], -1), len(after) - 1
        return pairs, axis

    def scale_indices(self) -> Spread | None:
        """Each element's scale after the moves, counted in row-major order. None if shapes hide it."""
        shape, of_scale = fixed_shape(self.codes), fixed_shape(self.scale)
        if shape is None or of_scale is None or any(fixed_shape(x.outputs[0]) is None for x in self.moves):
            return None
        count = math.prod(of_scale)
        alike = [(), (1,), of_scale] if count == 1 else [of_scale]
        if self.zero_point is not None and fixed_shape(self.zero_point) not in alike:
            return None
        if count == 1 and (len(of_scale) <= 1 or not self.block_size):
            spans = list(shape)
        elif -len(shape) <= self.axis < len(shape) and self.block_size >= 0:
            spans = [1] * len(shape) if self.block_size else list(shape)
            spans[self.axis] = self.block_size or 1
        else:
            return None
        counts = tuple(-(-size // span) for size, span in zip(shape, spans, strict=True))
        is_list = len(of_scale) <= 1 or count == 1
        if math.prod(counts) != count or not (is_list or (self.block_size and of_scale == counts)):
            return None
        return Spread(np.arange(count, dtype=np.int32).reshape(counts), tuple(spans)).moved(self.moves)


class Suffixes(NamedTuple):
    """What a weight's constants are called, after its own name."""

    codes: str = "_quantized"
    scale: str = "_scale"
    tensor_scale: str = "_tensor_scale"
    zero_point: str = "_zero_point"
    block_scale: str = "_block_scale"


class StoredTensor:
    """Adds the constants of an encoded weight, which `to_graph` may then decode for several readers."""

    def __init__(self, g: NodeBuilder, encoded: Encoded, name: str, suffixes: Suffixes | None = None) -> None:
        self._name, self._suffixes = name, suffixes or Suffixes()
        self._axis, self._block_size = encoded.axis, encoded.block_size

        def constant(array: Array, suffix: str) -> ir.Value:
            return g.constant(np.asarray(array, order="C"), name + suffix)

        self.codes = constant(encoded.codes, self._suffixes.codes)
        self._scale = constant(encoded.scale, self._suffixes.scale)
        self._tensor_scale = self._zero_point = None
        if encoded.tensor_scale is not None:
            self._tensor_scale = constant(encoded.tensor_scale, self._suffixes.tensor_scale)
        if encoded.zero_point is not None:
            self._zero_point = constant(encoded.zero_point, self._suffixes.zero_point)

    def to_graph(self, g: NodeBuilder, dtype: DType = FLOAT32, widen_scales: bool = False) -> ir.Value:
        """The weight as `dtype`: DequantizeLinear, after another one if the scales have two levels.

        With `widen_scales`, a Cast gives them that type first. Runtimes fold it when they load the file.
        """
        scale, scale_dtype = self._scale, dtype_of(self._scale)
        if widen_scales:
            name = self._name + self._suffixes.block_scale
            scale, scale_dtype = g("Cast", scale, name=name, to=int(onnx_type(dtype))), dtype
        if self._tensor_scale is not None:
            name = self._name + self._suffixes.block_scale
            scale, scale_dtype = g("DequantizeLinear", scale, self._tensor_scale, name=name), FLOAT32
        return g(
            "DequantizeLinear",
            self.codes,
            scale,
            self._zero_point,
            name=f"{self._name}_dequantized",
            axis=self._axis,
            block_size=self._block_size or None,
            output_dtype=None if scale_dtype == dtype else int(onnx_type(dtype)),
        )
