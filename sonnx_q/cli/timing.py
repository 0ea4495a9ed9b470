"""`sonnx-q bench`."""

import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.cli.clock import time_calls
from sonnx_q.cli.racing import peers_named, race
from sonnx_q.cli.terminal import Result
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.generation import LanguageModel
from sonnx_q.graph.source import Source
from sonnx_q.kernels.cores import default_threads
from sonnx_q.kernels.machine import instruction_set
from sonnx_q.report.text import printable, table
from sonnx_q.runtime.feed_files import Feed, FeedFiles, error_context
from sonnx_q.runtime.profile import Profile
from sonnx_q.runtime.random_feeds import random_feeds
from sonnx_q.sonnx.rep import Rep

_OPEN_SIZE, _PROMPT = 16, 128
_ROWS_SHOWN = 8
_RANDOM = "random inputs (give data or --size to change them)"


def time_runs(rep: Rep, inputs: Mapping[str, Any], runs: int | None = None) -> list[float]:
    return time_calls(lambda: rep.run(inputs), runs)


def conditions(threads: int | None = None) -> str:
    threads = threads or default_threads()
    return f"{threads} thread{'s' * (threads > 1)}, {instruction_set()}"


def bench_any(
    model: str,
    paths: Sequence[Path],
    batch_size: int | None,
    sizes: Sequence[str],
    context: int | None,
    file: str | None,
    runs: int | None,
    threads: int | None,
    precision: str,
    against: str | None,
) -> Result:
    peers = [] if against is None else peers_named(against)
    if paths and sizes:
        raise InputError("--size shapes random inputs, so it cannot be used with data")
    is_file = Path(model).is_file() or model.endswith(".onnx")
    if peers and not is_file:
        raise InputError(f"--against times one run of an .onnx file, which {model} is not")
    if paths or sizes or peers:
        if context or file:
            raise InputError(
                "--context and --file are for language models, with no data, --size or --against"
            )
    elif context or file or not is_file:
        return _bench_language_model(model, file, context, runs, threads, precision)
    elif any("past" in str(x.name) for x in Source(model).model(inner_types=False).graph.inputs):
        with suppress(UnsupportedError):
            return _bench_language_model(model, file, context, runs, threads, precision)
    return _bench_model(Path(model), paths, batch_size, sizes, runs, threads, precision, peers)


def _bench_model(
    path: Path,
    paths: Sequence[Path],
    batch_size: int | None,
    sizes: Sequence[str],
    runs: int | None,
    threads: int | None,
    precision: str,
    peers: Sequence[str],
) -> Result:
    start = time.perf_counter()
    rep = Rep(source := Source(path), threads, precision)
    preparing = time.perf_counter() - start
    model = source.model(inner_types=False)
    data = FeedFiles(paths, model, batch_size)
    feed = next(iter(data)) if paths else _random_feed(model, sizes)
    with error_context(feed.source):
        seconds, profile = time_runs(rep, feed.inputs, runs), rep.profile(feed.inputs)
    shapes = {name: list(x.shape) for name, x in feed.inputs.items() if isinstance(x, np.ndarray)}
    own = _result(feed.source, shapes, preparing, seconds, profile, threads, precision)
    if not peers:
        return own
    raced = race(rep, path, feed.inputs, peers, runs, threads or default_threads())
    return Result(own.facts | {"against": raced.facts}, f"{own.text}\n\n{raced.text}")


def _bench_language_model(
    source: str, file: str | None, length: int | None, runs: int | None, threads: int | None, precision: str
) -> Result:
    start = time.perf_counter()
    lm = LanguageModel(source, threads, precision, file=file)
    preparing, random = time.perf_counter() - start, np.random.default_rng(0)
    length = length or min(_PROMPT, (lm.context_length or _PROMPT + 1) - 1)
    *prompt, token = random.integers(lm.vocabulary_size or 2, size=length + 1).tolist()
    if lm.source_shape in (None, (None,)):
        context = lm.context(prompt if lm.source_shape else None)
    else:
        context = lm.context(
            random.standard_normal([n or _PROMPT for n in lm.source_shape or ()], np.float32)
        )

    def feed_after(kept: int, ids: list[int]) -> None:
        context.rewind(kept)
        context.feed(ids)

    reading = statistics.median(time_calls(lambda: feed_after(0, prompt), runs, warm_ups=1, fewest=1))
    seconds = time_calls(lambda: feed_after(length, [token]), runs)
    context.rewind(length)
    where, shapes = f"one token after {length} random ones", {"input_ids": [1, 1]}
    facts, text = _result(where, shapes, preparing, seconds, context.profile([token]), threads, precision)
    rate = 1 / facts["seconds"]["median"]
    return Result(
        facts | {"prompt_tokens": length, "prompt_seconds": reading, "tokens_per_second": rate},
        f"{text}\nPrompt: {length / reading:.0f} tokens a second. Then {rate:.1f} tokens a second.",
    )


def _result(
    source: str,
    shapes: Mapping[str, list[int]],
    preparing: float,
    seconds: list[float],
    profile: Profile,
    threads: int | None,
    precision: str,
) -> Result:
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
        printable(f"On {source}:"),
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
