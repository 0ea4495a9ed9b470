"""What each input of a decoder is for, and how to fill in those that follow from the tokens."""

import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from sonnx_q.formats.dtypes import Array, is_float, limits
from sonnx_q.runtime.feeds import Port

TOKENS = ("input_ids", "decoder_input_ids")
MASKS = ("attention_mask", "decoder_attention_mask")
POSITIONS = ("position_ids", "decoder_position_ids")
BRANCH = "use_cache_branch"
ROWS_TO_KEEP = ("num_logits_to_keep", "logits_to_keep")
ENCODER_MASK, ENCODER_STATES = "encoder_attention_mask", ("encoder_hidden_states", "encoder_outputs")

Key: TypeAlias = tuple[str, ...]
_SIDES = {"past", "present", "in", "out", "input", "output", "new", "next"}


def key_of(name: str | None) -> Key:
    """The same for a state's input and its output: past_key_values.0.key and present.0.key give (0, key)."""
    words = re.split(r"[\W_]+", re.sub(r"(past|present)_key_values?", "", str(name).lower()))
    return tuple(word for word in words if word and word not in _SIDES)


def is_from_encoder(key: Key) -> bool:
    return "encoder" in key or "cross" in key


class Piece(NamedTuple):
    """The tokens of one run."""

    ids: Array
    """[batch, new]"""
    seen: Array
    """[batch]: how many came before."""
    pads_left: bool
    rows: int
    """How many of the last positions need logits."""
    to_follow: int = 0
    """Tokens of the same prompt in later runs."""

    @property
    def past(self) -> int:
        return int(self.seen.max())

    @property
    def total(self) -> int:
        return self.past + self.ids.shape[1]


def _positions(piece: Piece, port: Port) -> Array:
    """Multimodal rotary embeddings take several sets, which are equal for text."""
    places = piece.seen[:, None] + np.arange(piece.ids.shape[1])
    if port.shape is not None and len(port.shape) == 3:
        return np.broadcast_to(places, (port.size(0) or 3, *places.shape))
    return places


def _mask(piece: Piece, port: Port) -> Array:
    slots = np.arange(port.size(-1) or piece.total)
    first = (piece.past - piece.seen) * piece.pads_left
    end = first + piece.seen + piece.ids.shape[1]
    is_token = (slots >= first[:, None]) & (slots < end[:, None])
    if port.shape is None or len(port.shape) < 4:
        return is_token
    is_seen = is_token[:, None, None] & (slots <= np.arange(piece.past, piece.total)[:, None])
    if port.dtype is None or not is_float(port.dtype):
        return is_seen
    return np.where(is_seen, 0, limits(port.dtype)[0])


Filler: TypeAlias = Callable[[Piece, Port], Array | int]
FILLERS: dict[str, Filler] = {
    **dict.fromkeys(TOKENS, lambda piece, port: piece.ids),
    **dict.fromkeys(MASKS, _mask),
    **dict.fromkeys(POSITIONS, _positions),
    **dict.fromkeys(ROWS_TO_KEEP, lambda piece, port: piece.rows),
    **dict.fromkeys(("past_sequence_length", "past_seq_len"), lambda piece, port: piece.past),
    **dict.fromkeys(("total_sequence_length", "total_seq_len"), lambda piece, port: piece.total),
    "cache_position": lambda piece, port: np.arange(piece.past, piece.total),
    "token_type_ids": lambda piece, port: np.zeros_like(piece.ids),
    BRANCH: lambda piece, port: piece.past > 0,
}


def filled(filler: Filler, piece: Piece, port: Port) -> Array:
    """With the declared type and rank."""
    array = np.asarray(filler(piece, port), port.dtype)
    extra = 0 if port.shape is None else len(port.shape) - array.ndim
    return port.accept(array.reshape((1,) * extra + array.shape[max(0, -extra) :]))
