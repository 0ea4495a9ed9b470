"""The keys of NumPy's indexing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sonnx_q.errors import InputError

_LAST = np.iinfo(np.int64).max


def spelled_out(keys: Sequence[Any], rank: int) -> list[Any]:
    spare = rank - sum(k is not None and k is not ... for k in keys)
    if spare < 0 or sum(k is ... for k in keys) > 1:
        raise InputError(f"too many indices for a tensor with {rank} axes")
    return [each for k in keys for each in ([slice(None)] * spare if k is ... else [k])]


def is_everything(key: slice) -> bool:
    return key.start is None and key.stop is None and key.step is None


def bounds(key: slice) -> tuple[Any, Any, int]:
    step = 1 if key.step is None else int(key.step)
    first, past = (0, _LAST) if step > 0 else (_LAST, -_LAST)
    return first if key.start is None else key.start, past if key.stop is None else key.stop, step
