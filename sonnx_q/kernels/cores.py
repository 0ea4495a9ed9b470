"""How many cores this process may use."""

import math
import os
from functools import cache
from pathlib import Path

_ranks = {"cores": 1, "quota": 1}
"""How many share each."""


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
