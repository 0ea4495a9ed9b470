"""A stored weight as one node reads it, and what replacing that node takes."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.builder import Inserter, NodeBuilder
from sonnx_q.graph.edit import Names, discard, stored_behind
from sonnx_q.graph.nodes import constant_of, operands
from sonnx_q.graph.quantized import QuantizedTensor
from sonnx_q.quantization.ptq.layers import op_of


@dataclass(frozen=True)
class StoredWeight:
    """Symmetric codes with a scale for each output channel, or for each block along K."""

    node: ir.Node
    tensor: QuantizedTensor
    scale: ir.Value
    """As it is stored, before any Cast."""
    shape: tuple[int, ...]
    k_axis: int
    """Of the codes. For a table, K runs along a row."""
    dtype: ir.DataType
    """The float type in which the node computes."""

    @classmethod
    def of(cls, node: ir.Node) -> "StoredWeight | None":
        """The weight of a MatMul, Gemm, Conv or Gather."""
        op = op_of(node)
        if op not in ("MatMul", "Gemm", "Conv", "Gather") or node.attributes.get_int("axis", 0) not in (
            0,
            -2,
        ):
            return None
        value = operands(node, 2)[op != "Gather"]
        tensor = QuantizedTensor.from_graph(value, lambda each: op_of(each) in ("Transpose", "Cast"))
        if tensor is None or not is_stored(tensor) or tensor.codes.const_value is None:
            return None
        shape = tuple(tensor.codes.const_value.shape.numpy())
        transposes = sum(
            x.op_type == "Transpose" and x.attributes.get_ints("perm") != (0, 1) for x in tensor.moves
        )
        if len(shape) != 2 and (op != "Conv" or transposes):
            return None
        k_axis = (transposes + (op in ("Conv", "Gather")) + node.attributes.get_int("transB", 0)) % 2
        scale = stored_behind(tensor.scale, lambda each: op_of(each) == "Cast")
        if scale is None or scale.const_value is None or not scale.const_value.shape.numpy():
            return None
        if tensor.axis % len(shape) != (k_axis if tensor.block_size else 1 - k_axis):
            return None
        dtype = float_type(tensor)
        return None if dtype is None else cls(node, tensor, scale, shape, k_axis, dtype)

    @property
    def codes(self) -> ir.Value:
        return self.tensor.codes

    @property
    def k(self) -> int:
        return self.shape[self.k_axis]

    @property
    def n(self) -> int:
        return self.shape[1 - self.k_axis]

    def rows(self, value: ir.Value) -> Array:
        """The codes or the scales of a matrix, a row for each output channel."""
        array = np.asarray(constant_of(value))
        return array.T if array.ndim == 2 and not self.k_axis else array.reshape(self.n, -1)


def is_stored(tensor: QuantizedTensor) -> bool:
    """Whether the codes are an initializer that no feed overrides, and their zero point is 0."""
    zero = np.zeros(1) if tensor.zero_point is None else constant_of(tensor.zero_point)
    is_fixed = tensor.codes.is_initializer() and not tensor.codes.is_graph_input()
    return is_fixed and zero is not None and not zero.astype(float).any()


def float_type(tensor: QuantizedTensor) -> ir.DataType | None:
    """What the codes have become after the tensor's moves."""
    for node in reversed((tensor.node, *tensor.moves)):
        if code := node.attributes.get_int("to" if node.op_type == "Cast" else "output_dtype"):
            return ir.DataType(code)
    made_by = tensor.scale.producer()
    if made_by is not None and made_by.op_type == "Cast":
        return ir.DataType(made_by.attributes.get_int("to", 0))
    return tensor.scale.dtype


def reads_pair(node: ir.Node) -> bool:
    """Whether an operand comes from a Q/DQ pair with a fixed scale, which runtimes fuse into the node."""
    tensors = (QuantizedTensor.from_graph(x) for x in node.inputs[:2])
    return any(x and not x.codes.is_initializer() and not x.block_size for x in tensors)


def beside(constant: ir.Value, names: Names) -> Inserter:
    """Makes nodes at the start of a constant's graph: folded there once, they serve all its subgraphs."""
    assert isinstance(constant.graph, ir.Graph)
    return Inserter(constant.graph[0], names, str(constant.name))


def cast_to(g: NodeBuilder, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    return x if x.dtype == dtype else g("Cast", x, to=int(dtype))


def left_operand(g: NodeBuilder, node: ir.Node) -> ir.Value:
    [x] = operands(node, 1)
    return g("Transpose", x, perm=(1, 0)) if node.attributes.get_int("transA") else x


def gemm_result(g: NodeBuilder, weight: StoredWeight, product: ir.Value) -> ir.Value:
    """alpha product + beta bias."""

    def scaled(x: ir.Value, name: str) -> ir.Value:
        factor = weight.node.attributes.get_float(name, 1.0)
        return x if factor == 1 else g("Mul", x, np.array(factor, weight.dtype.numpy()))

    y, bias = scaled(product, "alpha"), operands(weight.node, 3)[2]
    return y if bias is None else g("Add", y, scaled(bias, "beta"))


def replace_output(old: ir.Value, new: ir.Value, heir: ir.Value | None = None) -> None:
    """`new` takes the name of `old`, and the node that makes `heir`, or else `new`, that of its node."""
    node, successor = old.producer(), (heir or new).producer()
    assert node is not None
    assert successor is not None
    new.type, new.shape, successor.name = old.type, old.shape, node.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    new.name = old.name
    if node.graph is not None:
        discard(old)
