"""Mixtures of experts."""

from collections.abc import Sequence

from sonnx_q.kernels.kernel import Kernel
from sonnx_q.kernels.machine import PackedWeights


def grouped_gemm(experts: Sequence[PackedWeights], quantize_a: bool) -> Kernel:
    """Of x, the chosen experts, and optionally a bias for each expert and a share for each choice."""
    weights = {f"weights_{i}": each for i, each in enumerate(experts)}
    return Kernel("grouped_gemm", {"experts": len(experts), "quantize_a": quantize_a, **weights})
