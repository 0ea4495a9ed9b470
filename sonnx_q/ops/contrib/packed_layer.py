"""A frozen layer in training, whose narrow weight stays packed. No file holds it: export writes its nodes."""

from abc import ABC, abstractmethod

import onnx_ir as ir

from sonnx_q.formats.dtypes import Array, DType
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.contrib.fake_quantize import DOMAIN
from sonnx_q.ops.registry import Gradients, operator


class Layer(ABC):
    graph: ir.Graph
    """The file's own nodes, from one input to one output. A constant's name ends in #<number>."""
    is_lookup: bool

    @abstractmethod
    def __call__(self, x: Array) -> Array: ...

    @abstractmethod
    def input_gradient(self, dy: Array) -> Array: ...

    @abstractmethod
    def result_for(self, dtype: DType) -> ir.Value:
        """The matrix that it makes of a matrix, or of a list of indices."""


@operator("PackedLayer", domain=DOMAIN)
def packed_layer(x: Array, *, layer: Layer) -> Array:
    return layer(x)


@packed_layer.gradient
def _(dy: Array, y: Array, x: Array, *, layer: Layer) -> Gradients:
    return [lambda: layer.input_gradient(dy)]


@packed_layer.types
def _(x: DType | None, *, layer: Layer) -> list[DType | None]:
    return [None if x is None else dtype_of(layer.result_for(x))]


@packed_layer.shapes
def _(node: ir.Node) -> None:
    layer, dtype, sizes = node.attributes["layer"].value, dtype_of(node.inputs[0]), sizes_of(node.inputs[0])
    if dtype is not None and sizes is not None and (result := sizes_of(layer.result_for(dtype))):
        node.outputs[0].shape = ir.Shape([*(sizes if layer.is_lookup else sizes[:-1]), *result[1:]])
