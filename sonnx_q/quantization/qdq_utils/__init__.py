"""The Q/DQ graph utilities of NVIDIA ModelOpt, under the same names. See docs/qdq-utils.md.

Those that take or give GraphSurgeon's objects need the extra `graphsurgeon`. A function that fails raises a
`SonnxError`, and leaves its arguments as they were.
"""

from sonnx_q.quantization.qdq_utils._calibration import (
    read_calibration_cache,
    replace_scale_values,
    write_calibration_cache,
)
from sonnx_q.quantization.qdq_utils._fold import qdq_to_dq
from sonnx_q.quantization.qdq_utils._fp4 import fp4qdq_to_2dq, replace_fp4qdq_with_2dq
from sonnx_q.quantization.qdq_utils._insert import (
    insert_dq_nodes,
    insert_pre_quant_scale_nodes,
    insert_qdq_nodes,
)
from sonnx_q.quantization.qdq_utils._make import (
    make_gs_awq_scale,
    make_gs_dequantize_node,
    make_gs_dequantize_output,
    make_gs_pre_quant_scale_node,
    make_gs_pre_quant_scale_output,
    make_gs_quantize_node,
    make_gs_quantize_output,
    make_gs_quantized_weight,
    make_gs_scale,
    make_gs_zp,
    use_trt_qdq_ops,
)

__all__ = [
    "fp4qdq_to_2dq",
    "insert_dq_nodes",
    "insert_pre_quant_scale_nodes",
    "insert_qdq_nodes",
    "make_gs_awq_scale",
    "make_gs_dequantize_node",
    "make_gs_dequantize_output",
    "make_gs_pre_quant_scale_node",
    "make_gs_pre_quant_scale_output",
    "make_gs_quantize_node",
    "make_gs_quantize_output",
    "make_gs_quantized_weight",
    "make_gs_scale",
    "make_gs_zp",
    "qdq_to_dq",
    "read_calibration_cache",
    "replace_fp4qdq_with_2dq",
    "replace_scale_values",
    "use_trt_qdq_ops",
    "write_calibration_cache",
]
