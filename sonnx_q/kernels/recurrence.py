"""Layers that carry a state. Their results are float32."""

from sonnx_q.kernels.kernel import Kernel


def linear_attention(scale: float) -> Kernel:
    """Of the inputs of LinearRecurrence. A scale of 0 is one over the root of the key size."""
    return Kernel("linear_attention", {"scale": scale})


def causal_convolution(dilation: int, silu: bool) -> Kernel:
    """Of the inputs of CausalConv."""
    return Kernel("causal_convolution", {"dilation": dilation, "silu": silu})
