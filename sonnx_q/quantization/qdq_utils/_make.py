"""GraphSurgeon tensors and nodes, named as ModelOpt names them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import Array, DType, numpy_type, onnx_type

if TYPE_CHECKING:
    import onnx_graphsurgeon as gs

_uses_trt_ops = False


def graphsurgeon() -> ModuleType:
    try:
        import onnx_graphsurgeon
    except ImportError as error:
        raise UnsupportedError(
            "this function needs onnx-graphsurgeon: pip install 'sonnx_q[graphsurgeon]'"
        ) from error
    return onnx_graphsurgeon


def use_trt_qdq_ops() -> None:
    """From now on, in the whole process, make Q and DQ nodes as the `TRT_INT4` operators of domain `trt`.

    Example:
        >>> qdq_utils.use_trt_qdq_ops()
        >>> qdq_utils.make_gs_dequantize_node("w", [], []).op
        'TRT_INT4DequantizeLinear'
    """
    global _uses_trt_ops
    _uses_trt_ops = True


def dtype_from(dtype: int | DTypeLike) -> DType:
    """GraphSurgeon names a type either by its ONNX code or by its NumPy dtype."""
    return numpy_type(int(dtype) if isinstance(dtype, int | np.integer) else onnx_type(dtype))


def exactly(values: Array, dtype: DType, name: str) -> Array:
    """`values` as `dtype`, which must hold each of them."""
    values = np.asarray(values)
    if values.dtype == dtype:
        return values
    if values.dtype.kind not in "OUSMmc":
        plain = values if values.dtype.isbuiltin == 1 else values.astype(np.float32)
        with np.errstate(all="ignore"):
            converted = plain.astype(dtype)
            if np.array_equal(converted.astype(np.float64), plain):
                return converted
    raise InputError(f"{name} is {values.dtype}, with values that {dtype} cannot hold")


def constant(name: str, values: Array) -> gs.Constant:
    gs, values = graphsurgeon(), np.asarray(values)
    if values.dtype.isbuiltin == 1:
        return gs.Constant(name, values)
    # GraphSurgeon writes a TensorProto as it is, but would write an array of 4-bit values unpacked.
    return gs.Constant(name, gs.ir.tensor.LazyValues(onnx.numpy_helper.from_array(values, name)))


def variable(name: str, shape: Sequence[int], dtype: int | DTypeLike) -> gs.Variable:
    numpy_dtype = dtype_from(dtype)
    is_native = numpy_dtype.isbuiltin == 1 and not isinstance(dtype, int)
    return graphsurgeon().Variable(name, numpy_dtype if is_native else int(onnx_type(numpy_dtype)), shape)


def _linear_node(
    op_type: str,
    name: str,
    inputs: Sequence[gs.Tensor],
    outputs: Sequence[gs.Tensor],
    attributes: Mapping[str, Any] | None,
) -> gs.Node:
    return graphsurgeon().Node(
        f"TRT_INT4{op_type}" if _uses_trt_ops else op_type,
        f"{name}_{op_type}",
        dict(attributes or {}),
        list(inputs),
        list(outputs),
        domain="trt" if _uses_trt_ops else None,
    )


def make_gs_quantized_weight(name: str, wq: Array, dtype: int) -> gs.Constant:
    """The constant `<name>_i4` of ONNX type `dtype`. `wq` has one entry per element, and is packed here.

    Example:
        >>> qdq_utils.make_gs_quantized_weight("w", np.int8([-8, 7]), onnx.TensorProto.INT4).name
        'w_i4'
    """
    return constant(f"{name}_i4", exactly(wq, dtype_from(dtype), f"the quantized weight {name!r}"))


def make_gs_zp(name: str, shape: Sequence[int], dtype: int) -> gs.Constant:
    """The constant `<name>_zp`: zeros of that `shape` and ONNX type `dtype`.

    Example:
        >>> qdq_utils.make_gs_zp("w", [2], onnx.TensorProto.INT8).values
        array([0, 0], dtype=int8)
    """
    return constant(f"{name}_zp", np.zeros(shape, dtype_from(dtype)))


def make_gs_scale(name: str, scale: Array) -> gs.Constant:
    """The constant `<name>_scale`, which holds `scale`.

    Example:
        >>> qdq_utils.make_gs_scale("w", np.float32([0.5])).name
        'w_scale'
    """
    return constant(f"{name}_scale", scale)


def make_gs_awq_scale(name: str, scale: Array) -> gs.Constant:
    """The constant `<name>_awq_scale`, which holds `scale`.

    Example:
        >>> qdq_utils.make_gs_awq_scale("w", np.float32([0.5])).name
        'w_awq_scale'
    """
    return constant(f"{name}_awq_scale", scale)


def make_gs_quantize_output(name: str, shape: Sequence[int], dtype: int) -> gs.Variable:
    """The variable `<name>_QuantizeLinear_Output`, of that `shape` and ONNX type `dtype`.

    Example:
        >>> codes = qdq_utils.make_gs_quantize_output("w", [32, 10], onnx.TensorProto.INT4)
    """
    return variable(f"{name}_QuantizeLinear_Output", shape, dtype)


def make_gs_quantize_node(name: str, inputs: Sequence[gs.Tensor], outputs: Sequence[gs.Tensor]) -> gs.Node:
    """The node `<name>_QuantizeLinear`, from `inputs` to `outputs`.

    Example:
        >>> operands = [gs.Variable("w"), qdq_utils.make_gs_scale("w", np.float32(0.5))]
        >>> node = qdq_utils.make_gs_quantize_node("w", operands, [gs.Variable("codes")])
    """
    return _linear_node("QuantizeLinear", name, inputs, outputs, None)


def make_gs_dequantize_output(name: str, shape: Sequence[int], dtype: DTypeLike) -> gs.Variable:
    """The variable `<name>_DequantizeLinear_Output`, of that `shape` and `dtype`.

    Example:
        >>> weight = qdq_utils.make_gs_dequantize_output("w", [32, 10], np.float32)
    """
    return variable(f"{name}_DequantizeLinear_Output", shape, dtype)


def make_gs_dequantize_node(
    name: str,
    inputs: Sequence[gs.Tensor],
    outputs: Sequence[gs.Tensor],
    attributes: Mapping[str, Any] | None = None,
) -> gs.Node:
    """The node `<name>_DequantizeLinear`, from `inputs` to `outputs`, with `attributes`.

    Example:
        >>> operands = [gs.Variable("codes"), qdq_utils.make_gs_scale("w", np.float32([0.5, 2]))]
        >>> node = qdq_utils.make_gs_dequantize_node("w", operands, [gs.Variable("w")], {"axis": 0})
    """
    return _linear_node("DequantizeLinear", name, inputs, outputs, attributes)


def make_gs_pre_quant_scale_output(name: str, shape: Sequence[int], dtype: DTypeLike) -> gs.Variable:
    """The variable `<name>_PQS_Tensor`, of that `shape` and `dtype`.

    Example:
        >>> scaled = qdq_utils.make_gs_pre_quant_scale_output("w", [2, 32], np.float32)
    """
    return variable(f"{name}_PQS_Tensor", shape, dtype)


def make_gs_pre_quant_scale_node(
    name: str, inputs: Sequence[gs.Tensor], outputs: Sequence[gs.Tensor]
) -> gs.Node:
    """The Mul node `<name>_PQS`, from `inputs` to `outputs`.

    Example:
        >>> operands = [gs.Variable("x"), qdq_utils.make_gs_awq_scale("w", np.float32([0.5]))]
        >>> node = qdq_utils.make_gs_pre_quant_scale_node("w", operands, [gs.Variable("scaled")])
    """
    return graphsurgeon().Node("Mul", f"{name}_PQS", inputs=list(inputs), outputs=list(outputs))
