"""Text as training data, and a language model's losses on it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sonnx_q import autograd
from sonnx_q.eager.tensor import Tensor, constant
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array
from sonnx_q.generation.documents import documents
from sonnx_q.generation.whole import WholeSequences
from sonnx_q.sonnx.sonnx_model import SONNXModel


def windows_of(files: Sequence[Path], decoder: WholeSequences, tokens: int) -> Array:
    """The documents end to end, in rows of `tokens` and the one that follows them."""
    ends = decoder.config.token_ids("eos_token_id")[:1]
    parts = [
        np.array(ids + ends * (ids[-1:] != ends)) for ids in documents(files, decoder.files.folder) if ids
    ]
    joined = np.concatenate([np.zeros(0, np.int64), *parts])
    if len(joined) <= 2 * tokens:
        raise InputError(f"the text has {len(joined)} tokens; two sequences of {tokens} need more")
    return np.lib.stride_tricks.sliding_window_view(joined, tokens + 1)[::tokens]


def logits_of(net: SONNXModel, decoder: WholeSequences, ids: Array) -> Tensor:
    """[tokens of all sequences, vocabulary]"""
    logits = net.forward(*map(constant, decoder.feed(ids).values()), op_name=decoder.logits)
    return logits.reshape([ids.size, -1])


def next_token_loss(net: SONNXModel, decoder: WholeSequences, ids: Array) -> Tensor:
    return autograd.softmax_cross_entropy(logits_of(net, decoder, ids[:, :-1]), constant(ids[:, 1:].ravel()))
