"""Operators on text. A string tensor is an object array of `str`."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.registry import operator


@operator("StringConcat")
def string_concat(x: Array, y: Array) -> Array:
    return np.asarray(x + y, object)


@operator("StringSplit")
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    rows = [text.split(delimiter or None, maxsplit) for text in x.flat]
    width = max(map(len, rows), default=0)
    parts = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return parts.reshape(*x.shape, width), np.array(list(map(len, rows)), np.int64).reshape(x.shape)


@operator("StringNormalizer")
def string_normalizer(
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    if x.shape[:-1] not in ((), (1,)):
        raise InputError(f"expected strings of shape [C] or [1, C], not {list(x.shape)}")
    if locale.startswith(("tr", "az", "lt")):  # the languages with case rules of their own
        raise UnsupportedError(f"the case rules of locale {locale!r} are not implemented")
    change = choice(
        "case_change_action", case_change_action, {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
    )
    key: Any = str if is_case_sensitive else str.lower
    stopped = set(map(key, stopwords))
    kept = [change(text) for text in x.flat if key(text) not in stopped]  # type: ignore[operator]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)


@operator("RegexFullMatch")
def regex_full_match(x: Array, *, pattern: str = "") -> Array:
    """Python's syntax covers RE2's but for a few classes, which are refused rather than misread."""
    if re.search(r"\[:\^?\w+:\]", pattern):
        raise UnsupportedError(f"pattern {pattern!r} uses a POSIX class, which is not implemented")
    try:
        compiled = re.compile(pattern, re.ASCII)  # as in RE2, \w and \d are ASCII
    except re.error as error:
        raise UnsupportedError(f"pattern {pattern!r} is not understood: {error}") from error
    return np.array([compiled.fullmatch(text) is not None for text in x.flat], bool).reshape(x.shape)


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Array,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Array:
    pool = pool_strings or pool_int64s
    if not all(0 <= start <= len(pool) for start in ngram_counts):
        raise InputError(f"ngram_counts {list(ngram_counts)} are not positions in a pool of {len(pool)}")
    if min_gram_length < 1:
        raise InputError(f"min_gram_length is {min_gram_length}; expected at least 1")
    grams = [
        tuple(pool[at : at + length])
        for length, (start, end) in enumerate(
            zip(ngram_counts, [*ngram_counts[1:], len(pool)], strict=True), 1
        )
        for at in range(start, end, length)
    ]
    columns = dict(zip(grams, ngram_indexes, strict=True))
    rows = np.atleast_2d(x).tolist()
    counts = np.zeros((len(rows), max(ngram_indexes) + 1), np.float32)
    for row, found in zip(rows, counts, strict=True):
        for length in range(min_gram_length, min(max_gram_length, len(row)) + 1):
            for step in range(1, 2 if length == 1 else min(max_skip_count, len(row)) + 2):
                for gram in zip(*(row[i * step :] for i in range(length)), strict=False):
                    if gram in columns:
                        found[columns[gram]] += 1
    scale = np.array(weights or 1, np.float32)
    y = choice("mode", mode, {"TF": counts, "IDF": (counts > 0) * scale, "TFIDF": counts * scale})
    return y if x.ndim == 2 else y[0]
