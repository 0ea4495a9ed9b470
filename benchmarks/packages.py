"""Unchanged packages on ONNX Runtime and under `sonnx-q exec`: whether they agree, and their times.

usage: python -m benchmarks.packages [NAME ...] [--rounds N]

Each needs its package: rapidocr, magika, faster-whisper (with espeak-ng) or optimum-onnx.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

COUNTS = {"rapidocr": 10, "magika": 1000, "faster_whisper": 60, "optimum": 100}
_LAUNCHERS = {"onnxruntime": [], "sonnx_q": ["-m", "sonnx_q", "exec"]}
_PROGRAMS = str(Path(__file__).with_name("package_programs.py"))


class Run(NamedTuple):
    exact: list[Any]
    numbers: list[float]
    first: float
    """Seconds from the start of the process to its first result."""
    later: float
    """The mean seconds for each of the other inputs."""
    whole: float


def run(engine: str, name: str, count: int) -> Run:
    start = time.time()
    command = [sys.executable, *_LAUNCHERS[engine], _PROGRAMS, name, str(count)]
    done = subprocess.run(command, capture_output=True, text=True)
    whole = time.time() - start
    if done.returncode:
        raise RuntimeError(f"{name} failed on {engine}:\n{done.stderr}")
    if (found := json.loads(done.stdout.splitlines()[-1]))["engine"] != engine:
        raise RuntimeError(f"{name} ran on {found['engine']}, not on {engine}")
    (exact, numbers), times = zip(*found["results"], strict=True), found["times"]
    later = (times[-1] - times[0]) / (count - 1)
    return Run(list(exact), [x for some in numbers for x in some], times[0] - start, later, whole)


def agreement(theirs: Run, ours: Run) -> str:
    if unequal := sum(a != b for a, b in zip(theirs.exact, ours.exact, strict=True)):
        return f"{unequal} differ"
    difference = np.abs(np.subtract(theirs.numbers, ours.numbers)).max(initial=0)
    return f"the same, within {difference:.0e}" if difference else "the same"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(COUNTS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(
        "| Package | Inputs | Results | First result, s: ours, ONNX Runtime | Each later one, ms | Whole, s |"
    )
    for name in arguments.names:
        rounds = [{x: run(x, name, COUNTS[name]) for x in _LAUNCHERS} for _ in range(arguments.rounds)]
        cells = [name, str(COUNTS[name]), agreement(*rounds[0].values())]
        for field, unit in ("first", 1), ("later", 1e3), ("whole", 1):
            medians = (statistics.median(getattr(runs[x], field) for runs in rounds) for x in _LAUNCHERS)
            cells.append(", ".join(reversed([f"{median * unit:.4g}" for median in medians])))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
