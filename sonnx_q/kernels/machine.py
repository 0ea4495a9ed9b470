"""The way into the native extension, with the kernels and threads that this process should use."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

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
_EAGER_ARENA = Arena(most_spare=256 << 20, runs_kept=4096)


def instruction_set() -> str:
    available = targets()
    wanted = os.environ.get("SONNX_Q_ISA") or available[-1]
    if wanted not in available:
        raise UnsupportedError(f"SONNX_Q_ISA is {wanted!r}; this CPU runs {', '.join(available)}")
    return wanted


class Setup(NamedTuple):
    """What an engine is made from, and so what a kept plan is good for."""

    target: str
    threads: int
    cores: int

    @classmethod
    def of(cls, threads: int | None) -> "Setup":
        cores = default_threads()
        return cls(instruction_set(), min(threads or cores, _MOST_THREADS), cores)


def new_engine(threads: int | None = None) -> Engine:
    return Engine(*Setup.of(threads), None)


def eager_threads() -> int | None:
    """Outside a model nothing takes a `threads` argument, so the variable that BLAS obeys decides."""
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(wanted) if wanted.isdecimal() else None


def eager_setup() -> Setup:
    return Setup.of(eager_threads())


def eager_engine(setup: Setup) -> Engine:
    """For one plan. Such plans share an arena, or each would fault in new pages."""
    return Engine(*setup, _EAGER_ARENA)


def in_default_float_mode(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """For what computes constants in NumPy, which would obey the caller's flush-to-zero flag."""

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        result: _T = call_in_default_float_mode(lambda: function(*args, **kwargs))
        return result

    return call
