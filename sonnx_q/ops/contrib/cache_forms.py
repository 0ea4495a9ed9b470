"""The forms of GroupQueryAttention's cache that are smaller than a float for each channel of each token."""

from typing import NamedTuple

import numpy as np

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import E4M3, INT8, UINT8, DType, onnx_type
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.graph.shapes import rank_of
from sonnx_q.ops.arguments import check_choice, choice
from sonnx_q.ops.composing import ints, or_one, positions, size_of, widened
from sonnx_q.ops.requirements import require

_CACHE_TYPES = {8: (INT8, E4M3), 4: (UINT8,)}


class Codes(NamedTuple):
    """A quantized cache. A uint8 holds two 4-bit codes, each raised by 8, with the first in the low bits."""

    scale: Value
    dtype: DType

    def encode(self, g: Builder, x: Value) -> Value:
        levels = g("Mul", widened(g, x), g("Reciprocal", or_one(g, self.scale)))
        if self.dtype != UINT8:
            return g("QuantizeLinear", levels, np.float32(1), output_dtype=int(onnx_type(self.dtype)))
        codes = g("Add", g("Clip", g("Round", levels), np.float32(-8), np.float32(7)), np.float32(8))
        low, high = (g("Slice", codes, ints(i), size_of(g, x, 3), ints(3), ints(2)) for i in (0, 1))
        return g("QuantizeLinear", g("Add", low, g("Mul", high, np.float32(16))), np.float32(1))

    def decode(self, g: Builder, codes: Value) -> Value:
        levels = g("Cast", codes, to=1)
        if self.dtype == UINT8:
            high = g("Floor", g("Mul", levels, np.float32(1 / 16)))
            low = g("Sub", levels, g("Mul", high, np.float32(16)))
            pairs = g("Concat", *(g("Unsqueeze", x, ints(4)) for x in (low, high)), axis=4)
            levels = g("Sub", g("Reshape", pairs, ints(0, 0, 0, -1)), np.float32(8))
        return g("Mul", levels, self.scale)


def codes_of(
    g: Builder, letter: str, past: Value | None, scale: Value | None, kind: str, bits: int, heads: int
) -> Codes | None:
    """How the keys ("k") or the values ("v") are quantized, if they are."""
    check_choice(f"{letter}_quant_type", kind, ("NONE", "PER_TENSOR", "PER_CHANNEL"))
    if kind == "NONE":
        return None
    if scale is None:
        raise InvalidModelError(f"{letter}_quant_type is {kind!r}, which needs {letter}_scale")
    dtypes = choice("kv_cache_bit_width", bits, _CACHE_TYPES)
    dtype = dtype_of(past) or dtypes[0]
    check_choice(f"the type of a cache of {bits} bits", dtype, dtypes)
    if kind == "PER_TENSOR":
        return Codes(g("Reshape", scale, ints()), dtype)
    return Codes(scale if rank_of(scale) == 4 else g("Reshape", scale, ints(heads, 1, -1)), dtype)


class Window(NamedTuple):
    """One step of a cache of C rows that keeps the last W tokens at least, in order from row 0.

    When it is full it drops its oldest C - W + 1 rows at once. A step attends to a staged cache, which has
    the rows from before the step and all of the new ones.
    """

    dropped: Value
    """For each sequence, how many of its tokens come before row 0 of the staged cache."""
    staged: Value
    """How many rows the staged cache needs."""
    kept: Value
    """For each sequence and row of the present cache, its row in the staged one, or else -1."""

    def present(self, g: Builder, staged: Value) -> Value:
        """`staged` ends in a row of zeros, which fills the rows that are not in use."""
        shape = g("Concat", g("Shape", staged, end=2), ints(1, 1), axis=0)
        return g("GatherND", staged, g("Expand", self.kept, shape), batch_dims=2)

    def columns(self, g: Builder, bias: Value) -> Value:
        """Of a bias with a column for every token, those of the staged rows."""
        tokens = g("Add", g("Reshape", self.dropped, ints(-1, 1, 1, 1)), positions(g, self.staged))
        # A shorter sequence has rows to spare.
        tokens = g("Min", tokens, g("Sub", size_of(g, bias, 3), ints(1)))
        bias = g("Expand", bias, g("Concat", size_of(g, self.dropped, 0), ints(1, 1, 1), axis=0))
        shape = g("Concat", g("Shape", bias, end=3), ints(1), axis=0)
        return g("GatherElements", bias, g("Expand", tokens, shape), axis=3)


def window_of(g: Builder, past: Value, size: int, starts: Value, tokens: Value, lengths: Value) -> Window:
    """For a step of `tokens` rows, which takes each sequence from `starts` tokens to `lengths`."""
    capacity = size_of(g, past, 2)
    message = f"a sliding-window cache needs at least local_window_size ({size}) rows, from the first step on"
    capacity = require(g, capacity, g("GreaterOrEqual", capacity, ints(size)), message)
    gap = g("Sub", capacity, ints(size - 1))
    # gap * ceil((length - C) / gap), which is gap * floor((length - W) / gap).
    before, after = (
        g("Mul", g("Div", g("Max", g("Sub", length, ints(size)), ints(0)), gap), gap)
        for length in (starts, lengths)
    )
    staged = g("Add", g("ReduceMax", g("Sub", starts, before)), tokens)
    rows = g("Unsqueeze", positions(g, capacity), ints(1))
    held, shift = (g("Reshape", g("Sub", *x), ints(-1, 1, 1, 1)) for x in ((lengths, after), (after, before)))
    return Window(before, staged, g("Where", g("Less", rows, held), g("Add", rows, shift), np.int64(-1)))
