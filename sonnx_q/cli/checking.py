"""Try a quantized file in the runtime that it was made for."""

import logging
import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sonnx_q.cli.clock import time_calls
from sonnx_q.cli.peers import LOADERS, Feed, Peer, apart, find_peer, one_line
from sonnx_q.cli.terminal import Result
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.graph.source import Source
from sonnx_q.kernels.cores import default_threads
from sonnx_q.report.text import printable, table
from sonnx_q.sonnx.rep import Rep

_LEAST_DISAGREEMENT = 0.02  # a runtime's own int8 inputs of 4-bit layers stay below it
_SLOWER = 1.1


class _Trial(NamedTuple):
    outputs: Sequence[Any] | None = None
    seconds: float | None = None
    failure: str | None = None


def check_in_target(
    target: str, original: Path, written: Path, feed: Feed | None, timed: Feed | None
) -> Result:
    """Errors are measured on `feed`, and times on `timed`. Without them, the file is only loaded."""
    if target not in LOADERS:
        return Result(None, f"Not checked: {target} cannot be run from here.")
    if (peer := find_peer(target)) is None:
        return Result(None, f"Not checked: {target} is not installed.")
    ours, where = _in_sonnx_q(original, feed), peer.label
    feed, timed = (None, None) if ours is None else (feed, timed)  # made-up inputs may not suit the model
    before, after = _tried(peer, original, feed, timed), _tried(peer, written, feed, timed)
    if after.failure:
        also = "; so does the original" * bool(before.failure)
        raise UnsupportedError(f"{written} was written, but fails in {target}{also}: {after.failure}")
    facts: dict[str, Any] = {"runtime": where, "seconds": {"before": before.seconds, "after": after.seconds}}
    if feed is None or ours is None:
        return Result(facts, printable(f"{written} loads in {where}. Give data to run it there."))

    names = [y.name for y in Source(original).outline.graph.output]
    between, narrow = partial(apart, names, feed), _in_sonnx_q(written, feed)
    error, disagreement = between(before.outputs or ours, after.outputs), between(narrow, after.outputs).error
    # Random operators part even the float files.
    chance = 2 * between(ours, before.outputs).error if before.outputs else 0
    if disagreement > max(between(ours, narrow).error, chance, _LEAST_DISAGREEMENT):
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


def _tried(peer: Peer, path: Path, feed: Feed | None, timed: Feed | None) -> _Trial:
    try:
        run = peer.load(path, default_threads())
        if feed is None or timed is None:
            return _Trial()
        return _Trial(run(feed), statistics.median(time_calls(lambda: run(timed), None)))
    except Exception as error:  # each runtime has its own
        return _Trial(failure=one_line(error))
