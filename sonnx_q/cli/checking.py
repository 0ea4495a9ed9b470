"""Try a quantized file in the runtime that it was made for."""

import importlib
import logging
import math
import os
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sonnx_q.cli.terminal import Result
from sonnx_q.cli.timing import time_calls
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.graph.source import Source
from sonnx_q.kernels.machine import default_threads
from sonnx_q.report.findings import OutputFinding
from sonnx_q.report.outputs import Outputs
from sonnx_q.report.text import printable, table
from sonnx_q.sonnx.rep import Rep

Feed: TypeAlias = Mapping[str, Any]
_Run: TypeAlias = Callable[[Feed], Sequence[Any]]
_LEAST_DISAGREEMENT = 0.02  # a runtime's own int8 inputs of 4-bit layers stay below it
_SLOWER = 1.1


def _onnxruntime(runtime: Any, path: Path) -> _Run:
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = default_threads(), 4
    return partial(runtime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None)


def _openvino(runtime: Any, path: Path) -> _Run:
    config = {"INFERENCE_NUM_THREADS": default_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    model = runtime.Core().compile_model(path, "CPU", config)
    return lambda feed: model(dict(feed)).to_tuple()


_LOADERS = {"onnxruntime": _onnxruntime, "openvino": _openvino}


class _Trial(NamedTuple):
    outputs: Sequence[Any] | None = None
    seconds: float | None = None
    failure: str | None = None


def check_in_target(
    target: str, original: Path, written: Path, feed: Feed | None, timed: Feed | None
) -> Result:
    """Errors are measured on `feed`, and times on `timed`. Without them, the file is only loaded."""
    if target not in _LOADERS:
        return Result(None, f"Not checked: {target} cannot be run from here.")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        runtime = importlib.import_module(target)
    except ImportError:
        return Result(None, f"Not checked: {target} is not installed.")
    load, ours = partial(_LOADERS[target], runtime), _in_sonnx_q(original, feed)
    feed, timed = (None, None) if ours is None else (feed, timed)  # made-up inputs may not suit the model
    before, after = _tried(load, original, feed, timed), _tried(load, written, feed, timed)
    if after.failure:
        also = "; so does the original" * bool(before.failure)
        raise UnsupportedError(f"{written} was written, but fails in {target}{also}: {after.failure}")
    where = f"{target} {runtime.__version__.partition('-')[0]}"
    facts: dict[str, Any] = {"runtime": where, "seconds": {"before": before.seconds, "after": after.seconds}}
    if feed is None or ours is None:
        return Result(facts, printable(f"{written} loads in {where}. Give data to run it there."))

    apart, narrow = partial(_apart, Source(original), feed), _in_sonnx_q(written, feed)
    error, disagreement = apart(before.outputs or ours, after.outputs), apart(narrow, after.outputs).error
    # Random operators part even the float files.
    chance = 2 * apart(ours, before.outputs).error if before.outputs else 0
    if disagreement > max(apart(ours, narrow).error, chance, _LEAST_DISAGREEMENT):
        logging.warning(
            "%s does not agree with sonnx_q on %s: they differ by %.3g", target, written, disagreement
        )
    if before.seconds and after.seconds and after.seconds > _SLOWER * before.seconds:
        logging.warning("%s is slower in %s than the original", written, target)
    figures = {
        "error": error.error,
        "kl_divergence": error.kl_divergence,
        "difference_from_sonnx_q": disagreement,
    }
    facts |= {key: x if x is not None and math.isfinite(x) else None for key, x in figures.items()}
    rows = [
        ("time, ms", *("fails" if x.seconds is None else f"{x.seconds * 1e3:.2f}" for x in (before, after))),
        ("error", "", f"{error.error:.3g}"),
        *([] if error.kl_divergence is None else [("KL divergence", "", f"{error.kl_divergence:.3g}")]),
        ("difference from sonnx_q", "", f"{disagreement:.3g}"),
    ]
    return Result(facts, table([f"{written.name} in {where}"], ["before", "after"], rows))


def _in_sonnx_q(path: Path, feed: Feed | None) -> Sequence[Any] | None:
    with suppress(InputError):
        return None if feed is None else Rep(Source(path)).run(feed)
    return None


def _tried(load: Callable[[Path], _Run], path: Path, feed: Feed | None, timed: Feed | None) -> _Trial:
    try:
        run = load(path)
        if feed is None or timed is None:
            return _Trial()
        return _Trial(run(feed), statistics.median(time_calls(lambda: run(timed), None)))
    except Exception as error:  # each runtime has its own
        return _Trial(failure=" ".join(str(error).split()))


def _apart(
    source: Source, feed: Feed, expected: Sequence[Any] | None, found: Sequence[Any] | None
) -> OutputFinding:
    """At the worst output that counts."""
    if expected is None or found is None:
        return OutputFinding(np.inf, np.inf)
    names = [str(y.name) for y in source.model(inner_types=False).graph.outputs]
    outputs = Outputs(names, list(feed))
    for name, a, b in zip(names, expected, found, strict=True):
        outputs.add(feed, name, a, b)
    findings = outputs.findings()
    return max((findings[name] for name in outputs.judged()), key=lambda y: y.error)
