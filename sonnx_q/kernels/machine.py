"""The way into the native extension, with the kernels and threads that this process should use."""

import math
import os
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sonnx_q._native import Engine, KvCache, PackedWeights, Plan, TooLarge, Unsupported, targets
from sonnx_q.errors import UnsupportedError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

__all__ = ["Engine", "KvCache", "PackedWeights", "Plan", "TooLarge", "Unsupported"]

_MOST_THREADS = 256
_ranks = {"cores": 1, "quota": 1}
"""How many share each."""


def instruction_set() -> str:
    available = targets()
    wanted = os.environ.get("SONNX_Q_ISA") or available[-1]
    if wanted not in available:
        raise UnsupportedError(f"SONNX_Q_ISA is {wanted!r}; this CPU runs {', '.join(available)}")
    return wanted


@cache
def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU limit on this process's control group and those above it, in cores."""

    def words(path: Path) -> list[str]:
        try:
            return path.read_text().split()
        except OSError:
            return []

    limits = [words(root / "cpu/cpu.cfs_quota_us") + words(root / "cpu/cpu.cfs_period_us")]
    group = next((Path(line[4:]) for line in words(membership) if line.startswith("0::/")), Path())
    limits += [words(root / folder / "cpu.max") for folder in (group, *group.parents)]
    shares = [int(x[0]) / int(x[1]) for x in limits if len(x) == 2 and x[0].isdigit()]
    return min(shares, default=math.inf)


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def share_cores(on_these_cores: int, on_this_machine: int) -> None:
    """Say how many ranks of a job run there, this one included."""
    _ranks.update(cores=on_these_cores, quota=on_this_machine)


def default_threads() -> int:
    return max(1, math.ceil(min(len(usable_cores()) // _ranks["cores"], cpu_quota() / _ranks["quota"])))


def new_engine(threads: int | None = None) -> Engine:
    return Engine(instruction_set(), min(threads or default_threads(), _MOST_THREADS))


def eager_threads() -> int | None:
    """Outside a model nothing takes a `threads` argument, so the variable that BLAS obeys decides."""
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(wanted) if wanted.isdecimal() else None
