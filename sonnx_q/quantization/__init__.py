"""Tools that turn a model into a quantized one."""

from sonnx_q.quantization import qdq_utils

__all__ = ["qdq_utils"]
