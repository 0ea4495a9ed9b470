"""The way into the native extension, with the kernels and threads that this process should use."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from sonnx_q._native import (
    Arena,
    Engine,
    KvCache,
    PackedWeights,
    Plan,
    TooLarge,
    Unsupported,
    call_in_default_float_mode,
    targets,
)
from sonnx_q.errors import UnsupportedError
from sonnx_q.kernels.cores import default_threads

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

__all__ = ["Engine", "KvCache", "PackedWeights", "Plan", "TooLarge", "Unsupported"]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_MOST_THREADS = 256
_EAGER_ARENA = Arena(most_spare=64 << 20, runs_kept=256)


def instruction_set() -> str:
    available = targets()
    wanted = os.environ.get("SONNX_Q_ISA") or available[-1]
    if wanted not in available:
        raise UnsupportedError(f"SONNX_Q_ISA is {wanted!r}; this CPU runs {', '.join(available)}")
    return wanted


def new_engine(threads: int | None = None, arena: Arena | None = None) -> Engine:
    cores = default_threads()
    return Engine(instruction_set(), min(threads or cores, _MOST_THREADS), cores, arena)


def eager_threads() -> int | None:
    """Outside a model nothing takes a `threads` argument, so the variable that BLAS obeys decides."""
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(wanted) if wanted.isdecimal() else None


def eager_engine() -> Engine:
    """For one call. Such calls share an arena, or each would fault in new pages."""
    return new_engine(eager_threads(), _EAGER_ARENA)


def in_default_float_mode(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """For what computes constants in NumPy, which would obey the caller's flush-to-zero flag."""

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        result: _T = call_in_default_float_mode(lambda: function(*args, **kwargs))
        return result

    return call
