"""ONNX Runtime computes a DequantizeLinear that it cannot fuse anew in each run, so none is left to it.

It fuses none that a Gather or a Transpose reads, and fails to load one whose codes are an outer graph's.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import UINT4, UINT8
from sonnx_q.formats.packing import pack_codes
from sonnx_q.graph.builder import Inserter
from sonnx_q.graph.edit import Names, graphs_of
from sonnx_q.graph.nodes import nodes_of, operands
from sonnx_q.graph.quantized import QuantizedTensor
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.passes.analysis import Analysis
from sonnx_q.passes.fuse import activations
from sonnx_q.passes.fuse.fusion import Fusion
from sonnx_q.quantization.ptq.layers import op_of
from sonnx_q.quantization.ptq.lowering.stored import (
    StoredWeight,
    beside,
    cast_to,
    float_type,
    gemm_result,
    is_stored,
    left_operand,
    reads_pair,
    replace_output,
)

_BITS = {ir.DataType.INT4: 4, ir.DataType.INT8: 8}
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_BLOCKS = (64, 32, 16, 128, 256)  # of MatMulNBits, the best first
_INT8_INPUTS = 4  # the accuracy_level of its integer kernels, which its own fusion chooses too


def lower_for_onnxruntime(model: ir.Model) -> None:
    names, readers = Names(model.graph), defaultdict[ir.Value, list[StoredWeight]](list)
    for node in nodes_of(model.graph):
        if node.op_type != "Conv" and (weight := StoredWeight.of(node)) and weight.dtype in _FLOATS:
            readers[weight.codes].append(weight)
    for codes, weights in readers.items():
        # Other readers would keep the codes in the file a second time.
        are_all = len({x.tensor.node for x in weights}) == len(codes.uses())
        if are_all and all(map(_suits_n_bits, weights)) and len({x.dtype for x in weights}) == 1:
            _to_n_bits(weights, names)
            continue
        for table in (x for x in weights if x.node.op_type == "Gather" and x.k_axis):
            _gather_codes(table, names)
    for node in nodes_of(model.graph):
        tensor = QuantizedTensor.read_by(node, 0) if op_of(node) == "DequantizeLinear" else None
        if tensor and node.graph is not None and is_stored(tensor) and not _is_fused(node.outputs[0]):
            _widen_at_load(tensor, names)
    for graph in graphs_of(model.graph):
        _fuse_gelus(graph, names)
    if any(node.domain == DOMAIN for node in nodes_of(model.graph)):
        model.opset_imports.setdefault(DOMAIN, 1)


def _suits_n_bits(weight: StoredWeight) -> bool:
    has_blocks = weight.tensor.block_size in (0, *_BLOCKS)
    return weight.codes.dtype in _BITS and has_blocks and not reads_pair(weight.node)


def _to_n_bits(weights: Sequence[StoredWeight], names: Names) -> None:
    """MatMulNBits and GatherBlockQuantized read the same bytes: [N, blocks, bytes of a block]."""
    first, g = weights[0], beside(weights[0].codes, names)
    name, bits, k, n = first.codes.name, _BITS[first.codes.dtype or ir.DataType.INT8], first.k, first.n
    size = first.tensor.block_size or min(_BLOCKS[:3], key=lambda size: -k % size)
    count = -(-k // size)

    def pack() -> ir.Tensor:
        rows = np.pad(first.rows(first.codes).astype(np.int8), [(0, 0), (0, count * size - k)])
        shifted = np.ascontiguousarray(rows).view(UINT8) + np.uint8(1 << bits - 1)
        return ir.Tensor((pack_codes(shifted.view(UINT4)) if bits == 4 else shifted).reshape(n, count, -1))

    def scale_rows() -> ir.Tensor:
        return ir.Tensor(np.ascontiguousarray(first.rows(first.scale)))

    shape = ir.Shape([n, count, size * bits // 8])
    packed = g.constant(ir.LazyTensor(pack, ir.DataType.UINT8, shape), f"{name}_packed")
    shape, stored_type = (
        ir.Shape([n, count if first.tensor.block_size else 1]),
        first.scale.dtype or first.dtype,
    )
    scales = g.constant(ir.LazyTensor(scale_rows, stored_type, shape), f"{first.scale.name}_rows")
    scales = cast_to(g, scales, first.dtype)
    if shape[1] != count:
        scales = g("Expand", scales, np.array([n, count]))
    table = g("Reshape", packed, np.array([n, -1])) if any(_is_table(x) for x in weights) else None
    for weight in weights:
        node, g = weight.node, Inserter(weight.node, names, f"{weight.node.name}_int{bits}")
        form: dict[str, Any] = {"domain": DOMAIN, "bits": bits, "block_size": size}
        if _is_table(weight):
            y = found = g("GatherBlockQuantized", table, node.inputs[1], scales, **form)
            if count * size > k:
                y = g("Slice", y, np.array([0]), np.array([k]), np.array([-1]))
        else:
            x = left_operand(g, node)
            found = g("MatMulNBits", x, packed, scales, K=k, N=n, accuracy_level=_INT8_INPUTS, **form)
            y = gemm_result(g, weight, found)
        replace_output(node.outputs[0], y, found)


def _is_table(weight: StoredWeight) -> bool:
    return weight.node.op_type == "Gather"


def _gather_codes(table: StoredWeight, names: Names) -> None:
    """Look up the codes as they are stored, and dequantize only those rows."""
    g, ids, size = beside(table.codes, names), table.node.inputs[1], table.tensor.block_size
    if size not in (0, *_BLOCKS):
        return
    scales = cast_to(g, table.scale, table.dtype)
    scales = scales if size else g("Reshape", scales, np.array([-1, 1]))
    g = Inserter(table.node, names, f"{table.node.name}_rows")
    if table.codes.dtype == ir.DataType.INT8:
        found = g("Gather", table.codes, ids)
        y = g("Mul", g("Cast", found, to=int(table.dtype)), g("Gather", scales, ids))
    else:
        y = found = g("GatherBlockQuantized", table.codes, ids, scales, domain=DOMAIN, block_size=size)
    replace_output(table.node.outputs[0], y, found)


def _is_fused(weight: ir.Value) -> bool:
    """Or is to stay all the same: between two pairs, the runtime would round a float weight itself."""
    for node in weight.consumers():
        if op_of(node) in ("Transpose", "Cast") and _is_fused(node.outputs[0]):
            return True
        if op_of(node) == "Add":  # an int32 bias
            return True
        is_batched = op_of(node) == "MatMul" and len(weight.shape or ()) > 2  # it misreads their scales
        if op_of(node) in ("Conv", "ConvTranspose", "Gemm", "MatMul") and reads_pair(node):
            return not is_batched
    return False


def _widen_at_load(tensor: QuantizedTensor, names: Names) -> None:
    """Cast and Mul are folded when the file is loaded, and the float kernel can pack its weight then."""
    [codes], dtype = operands(tensor.node, 1), float_type(tensor)
    g, shape = Inserter(tensor.node, names, str(tensor.node.outputs[0].name)), codes.const_value.shape.numpy()
    if dtype is None or not shape:
        return
    axis, scale = tensor.axis % len(shape), cast_to(g, tensor.scale, ir.DataType.FLOAT)
    if tensor.block_size:
        places = g("Range", np.int64(0), np.int64(shape[axis]), np.int64(1))
        scale = g("Gather", scale, g("Div", places, np.int64(tensor.block_size)), axis=axis)
    else:
        scale = g("Reshape", scale, np.array([-1] + [1] * (len(shape) - 1 - axis)))
    y = g("Mul", g("Cast", codes, to=int(ir.DataType.FLOAT)), scale)
    replace_output(tensor.node.outputs[0], y if dtype == ir.DataType.FLOAT else g("Cast", y, to=int(dtype)))


def _fuse_gelus(graph: ir.Graph, names: Names) -> None:
    """It gives each reader of a Q/DQ pair a copy, and then no longer sees the formula's two x as one."""
    if not {"Erf", "Tanh"} & {node.op_type for node in graph}:
        return
    analysis = Analysis(graph)
    for node in reversed(list(graph)):
        is_product = op_of(node) in ("Mul", "Div") and node.graph is not None
        found = activations.recognise(Fusion(analysis, node), node) if is_product else None
        if found is None or (raised := found.producer()) is None:
            continue
        [x] = operands(raised, 1)
        raised.resize_inputs(0)  # it is in no graph, and must not count as a reader
        if raised.op_type == "Gelu" and QuantizedTensor.from_graph(x):
            name = "FastGelu" if raised.attributes.get_string("approximate") == "tanh" else "Gelu"
            replace_output(node.outputs[0], Inserter(node, names, "gelu")(name, x, domain=DOMAIN))
