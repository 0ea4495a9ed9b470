"""Mixtures of experts, and what their routers need."""

from collections.abc import Sequence

from sonnx_q.kernels.kernel import Kernel
from sonnx_q.kernels.machine import PackedWeights


def grouped_gemm(experts: Sequence[PackedWeights], quantize_a: bool) -> Kernel:
    """Of x, the chosen experts, and optionally a bias for each expert and a share for each choice."""
    weights = {f"weights_{i}": each for i, each in enumerate(experts)}
    return Kernel("grouped_gemm", {"experts": len(experts), "quantize_a": quantize_a, **weights})


def top_k(axis: int, largest: bool) -> Kernel:
    return Kernel("top_k", {"axis": axis, "largest": largest})
