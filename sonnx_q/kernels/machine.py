"""The way into the native extension, with the kernels and threads that this process should use."""

import math
import os
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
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

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

__all__ = ["Engine", "KvCache", "PackedWeights", "Plan", "TooLarge", "Unsupported"]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_MOST_THREADS = 256
_ranks = {"cores": 1, "quota": 1}
"""How many share each."""
_EAGER_ARENA = Arena(most_spare=64 << 20, runs_kept=256)


def instruction_set() -> str:
    available = targets()
    wanted = os.environ.get("SONNX_Q_ISA") or available[-1]
    if wanted not in available:
        raise UnsupportedError(f"SONNX_Q_ISA is {wanted!r}; this CPU runs {', '.join(available)}")
    return wanted


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


@cache
def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU limit on this process's control group and those above it, in cores."""
    lines = (line.split(":", 2) for line in _words(membership) if line.count(":") > 1)
    groups = {name: Path(path.lstrip("/")) for _, names, path in lines for name in names.split(",")}
    v1, v2 = groups.get("cpu", Path()), groups.get("", Path())
    limits = [_words(root / folder / "cpu.max") for folder in (v2, *v2.parents)]
    for folder in (root / "cpu" / x for x in (v1, *v1.parents)):
        limits.append(_words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us"))
    return min((int(x[0]) / int(x[1]) for x in limits if len(x) == 2 and x[0].isdigit()), default=math.inf)


@cache
def core_of(cpu: int, root: Path = Path("/sys/devices/system/cpu")) -> str:
    """The same for all hardware threads of one physical core."""
    return "".join(_words(root / f"cpu{cpu}/topology/thread_siblings_list")) or str(cpu)


def usable_cores() -> set[str]:
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return set(map(core_of, cpus))


def share_cores(on_these_cores: int, on_this_machine: int) -> None:
    """Say how many ranks of a job run there, this one included."""
    _ranks.update(cores=on_these_cores, quota=on_this_machine)


def default_threads() -> int:
    return max(1, math.ceil(min(len(usable_cores()) // _ranks["cores"], cpu_quota() / _ranks["quota"])))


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
