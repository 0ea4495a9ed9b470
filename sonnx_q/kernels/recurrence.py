"""Layers that carry a state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sonnx_q.kernels.gemm import AnyWeights, Epilogue, Input, Operation
from sonnx_q.kernels.kernel import Kernel
from sonnx_q.kernels.machine import Array


def linear_attention(scale: float) -> Kernel:
    """Of the inputs of LinearRecurrence, in float32. A scale of 0 is one over the root of the key size."""
    return Kernel("linear_attention", {"scale": scale})


def causal_convolution(dilation: int, silu: bool) -> Kernel:
    """Of the inputs of CausalConv. The results are float32."""
    return Kernel("causal_convolution", {"dilation": dilation, "silu": silu})


class Cell(NamedTuple):
    """What is constant in an RNN, GRU or LSTM, beside its weights and biases."""

    kind: str
    direction: str
    activations: Sequence[tuple[str, float, float]]
    """Three for each direction, each with its alpha and beta."""
    batch_first: bool = False
    clip: float | None = None
    input_forget: bool = False
    peepholes: Array | None = None
    reset_bias: Array | None = None
    """The recurrent bias of a GRU's candidate, if the GRU is linear before its reset gate."""


def recurrent(
    cell: Cell,
    weights: Sequence[AnyWeights],
    bias: Array,
    scales: tuple[Array, Array] | None = None,
) -> Kernel:
    """Of x, and optionally the lengths and the initial h and c.

    `weights` are the input's, [inputs, directions * gates * size], and the state's, with a group for each
    direction. A GRU without a `reset_bias` has its candidate's apart, as a third.
    int8 weights have `scales` by column. The input and the state are then quantized by their ranges.
    """
    operations = [Operation("add", bias)]
    epilogue = Epilogue(operations)
    if scales is not None:
        epilogue = Epilogue([Operation("mul", Input.SCALE), *operations], offset=np.zeros((), np.int32))
    settings = epilogue.settings() | cell._asdict()
    settings["cell"] = settings.pop("kind")
    settings["activations"] = " ".join(name for name, _, _ in cell.activations)
    settings["parameters"] = np.array([parameters for _, *parameters in cell.activations], np.float32)
    settings |= zip(("input_weights", "state_weights", "candidate_weights"), weights, strict=False)
    settings |= zip(("input_scale", "state_scale"), scales or (), strict=False)
    return Kernel("recurrent", settings)
