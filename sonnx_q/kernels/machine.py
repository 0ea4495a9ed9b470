"""The way into the native extension, with the kernels and threads that this process should use."""

import math
import os
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sonnx_q._native import Declined, Plan, TooLarge, targets
from sonnx_q.errors import InputError, UnsupportedError

Array: TypeAlias = NDArray[Any]

__all__ = ["Array", "Declined", "TooLarge", "new_plan", "run_step", "try_step"]

_MOST_THREADS = 256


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


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(cores, cpu_quota())))


def new_plan(input_count: int, threads: int | None = None) -> Plan:
    return Plan(instruction_set(), min(threads or default_threads(), _MOST_THREADS), input_count)


def _threads_for_a_step() -> int | None:
    """Outside a model nothing takes a `threads` argument, so the variable that BLAS obeys decides."""
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(wanted) if wanted.isdecimal() else None


def try_step(kind: str, /, *operands: Any, keep_layout: bool = True, **settings: Any) -> Any:
    """One native step, outside any model. It may raise `Declined` or `TooLarge`."""
    plan = new_plan(len(operands), _threads_for_a_step())
    plan.seal([plan.add_step(kind, settings, range(len(operands)), 1, None)], keep_layout)
    return plan.run([np.asarray(x) for x in operands])[0]


def run_step(kind: str, /, *operands: Any, **settings: Any) -> Any:
    """As `try_step`, for a caller with no other way to its result, which is in row-major order."""
    try:
        return try_step(kind, *operands, keep_layout=False, **settings)
    except Declined as reason:
        raise InputError(str(reason)) from None
    except TooLarge:
        raise InputError("the result is too large to allocate") from None
