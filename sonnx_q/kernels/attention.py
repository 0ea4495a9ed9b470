"""Attention, and the steps around it."""

from collections.abc import Collection, Sequence

import numpy as np

from sonnx_q.kernels.kernel import Kernel
from sonnx_q.kernels.machine import DType

MOST_MASKS = 4


def kv_append(overwrites: bool) -> Kernel:
    """Of a KV cache, the new tokens, where they start in each sequence, and the total length.

    `overwrites` lets it write within the past too, which nothing else may then read.
    """
    return Kernel("kv_append", {"overwrites": overwrites})


def attention(
    *,
    scale: float | None,
    softcap: float,
    grouped: bool,
    masks: Sequence[str],
    fills: Sequence[float],
    empty_rows: str,
    rounded: DType,
    rounds: Collection[str],
) -> Kernel:
    """Its operands and options are those of the operator SDPA."""
    stages = {f"round_{stage}": stage in rounds for stage in ("product", "scale", "masks", "softmax")}
    settings = {"scale": scale, "softcap": softcap, "grouped": grouped, "empty_rows": empty_rows}
    masking = {"masks": " ".join(masks), "fills": np.array(fills, np.float32)}
    return Kernel("attention", settings | masking | stages | {"rounded": rounded.name})


def attention_gradient(scale: float, softcap: float) -> Kernel:
    """Of dy and the operands of SDPA: the gradients of query, key, value and sink, by query head."""
    return Kernel("attention_gradient", {"scale": scale, "softcap": softcap})


def rotate(width: int, interleaved: bool, by_channel: bool) -> Kernel:
    """Its operands and options are those of the operator Rotate."""
    return Kernel("rotate", {"width": width, "interleaved": interleaved, "by_channel": by_channel})


def grouped_heads(allowzero: int) -> Kernel:
    """A Reshape for the queries in the third operand, which leaves repeated KV heads as they were."""
    return Kernel("grouped_heads", {"allowzero": allowzero})
