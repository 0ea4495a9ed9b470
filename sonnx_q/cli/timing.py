"""`sonnx-q bench`."""

import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.cli.terminal import Result
from sonnx_q.errors import InputError
from sonnx_q.graph.source import Source
from sonnx_q.kernels.machine import default_threads, instruction_set
from sonnx_q.report.text import printable, table
from sonnx_q.runtime.feed_files import Feed, FeedFiles, error_context
from sonnx_q.runtime.random_feeds import random_feeds
from sonnx_q.sonnx.rep import Rep

_OPEN_SIZE = 16
_SECONDS, _FEWEST_RUNS, _WARM_UPS = 1.0, 5, 2
_ROWS_SHOWN = 8
_RANDOM = "random inputs (give data or --size to change them)"


def time_runs(rep: Rep, inputs: Mapping[str, Any], runs: int | None = None) -> list[float]:
    """Seconds for each run. There is no progress bar, since drawing it would disturb them."""
    for _ in range(_WARM_UPS):
        rep.run(inputs)
    seconds: list[float] = []
    deadline = time.perf_counter() + (0 if runs else _SECONDS)
    while (start := time.perf_counter()) < deadline or len(seconds) < (runs or _FEWEST_RUNS):
        rep.run(inputs)
        seconds.append(time.perf_counter() - start)
    return seconds


def conditions(threads: int | None = None) -> str:
    threads = threads or default_threads()
    return f"{threads} thread{'s' * (threads > 1)}, {instruction_set()}"


def bench_model(
    path: Path,
    paths: Sequence[Path],
    batch_size: int | None,
    sizes: Sequence[str],
    runs: int | None,
    threads: int | None,
    precision: str,
) -> Result:
    if paths and sizes:
        raise InputError("--size shapes random inputs, so it cannot be used with data")
    start = time.perf_counter()
    rep = Rep(source := Source(path), threads, precision)
    preparing = time.perf_counter() - start
    model = source.model(inner_types=False)
    data = FeedFiles(paths, model, batch_size)
    feed = next(iter(data)) if paths else _random_feed(model, sizes)
    with error_context(feed.source):
        seconds, profile = time_runs(rep, feed.inputs, runs), rep.profile(feed.inputs)
    shapes = {name: list(x.shape) for name, x in feed.inputs.items() if isinstance(x, np.ndarray)}
    spread = {"median": statistics.median(seconds), "fastest": min(seconds), "slowest": max(seconds)}
    facts = {
        "inputs": shapes,
        "threads": threads or default_threads(),
        "instruction_set": instruction_set(),
        "precision": precision,
        "prepare_seconds": preparing,
        "runs": len(seconds),
        "seconds": spread,
        "profile": [step._asdict() for step in profile],
    }
    parts = [
        printable(f"On {feed.source}:"),
        table(["input", "shape"], [], [*shapes.items()], _ROWS_SHOWN),
        "\n".join(map(printable, str(profile).split("\n"))),
        f"Prepared in {preparing:.2f} s. {len(seconds)} runs with {conditions(threads)}, {precision}:\n"
        + ", ".join(f"{name} {x * 1e3:.3f} ms" for name, x in spread.items()),
    ]
    return Result(facts, "\n\n".join(parts))


def _random_feed(model: ir.Model, settings: Sequence[str]) -> Feed:
    inputs = [x for x in model.graph.inputs if not x.is_initializer()]
    axes = {n.value for x in inputs for n in x.shape or () if isinstance(n, ir.SymbolicDim) and n.value}
    sizes = {}
    for setting in settings:
        axis, _, size = setting.rpartition("=")
        if axis not in axes or not size.isdecimal():
            hint = f"the named axes are {', '.join(sorted(axes))}" if axes else "the model has no named axis"
            raise InputError(f"--size is {setting!r}; expected AXIS=N, and {hint}")
        sizes[axis] = int(size)
    with error_context(_RANDOM):
        return Feed(_RANDOM, next(random_feeds(inputs, _OPEN_SIZE, sizes)))
