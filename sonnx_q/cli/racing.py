"""`sonnx-q bench --against`."""

import math
import statistics
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sonnx_q.cli.clock import time_calls
from sonnx_q.cli.peers import LOADERS, Feed, Run, apart, find_peer, one_line
from sonnx_q.cli.terminal import Result
from sonnx_q.errors import InputError
from sonnx_q.report.text import printable, table
from sonnx_q.sonnx.rep import Rep

_ROUNDS, _PAUSE = 3, 0.1
# Relative L2 distances. Sums in another order stay below the first, and flipped roundings to int8 the second.
_VERDICTS = {"agrees": 1e-4, "is close": 0.02, "differs": math.inf}


def peers_named(against: str) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in against.split(",")))
    if unknown := [name for name in names if name not in LOADERS]:
        raise InputError(f"--against names {unknown[0]!r}; expected some of {','.join(LOADERS)}")
    return names


def race(rep: Rep, path: Path, feed: Feed, names: Sequence[str], runs: int | None, threads: int) -> Result:
    """The engines take turns, so that a busy machine slows all alike."""
    engines: dict[str, Run] = {"sonnx_q": rep.run}
    facts: dict[str, dict[str, Any]] = {"sonnx_q": {"runtime": "sonnx_q"}}
    ours, notes = rep.run(feed), []
    for name in names:
        peer = find_peer(name)
        facts[name] = {"runtime": peer.label if peer else name}
        try:
            if peer is None:
                raise ImportError("it is not installed")
            outputs = (run := peer.load(path, threads))(feed)
        except Exception as error:  # each runtime has its own
            facts[name]["failure"] = one_line(error)
            notes.append(printable(f"Not timed in {facts[name]['runtime']}: {one_line(error)}"))
            continue
        engines[name], difference = run, apart(rep.output_names, feed, ours, outputs).error
        verdict = next((word for word, most in _VERDICTS.items() if difference <= most), "differs")
        facts[name] |= {"difference": difference if math.isfinite(difference) else None, "verdict": verdict}
    seconds = {name: list[float]() for name in engines}
    for _ in range(_ROUNDS):
        for name, run in engines.items():
            time.sleep(_PAUSE)  # until the last engine's threads have stopped spinning
            seconds[name] += time_calls(partial(run, feed), runs, warm_ups=1, fewest=2, share=1 / _ROUNDS)
    rows = []
    for name, own in seconds.items():
        found = facts[name]
        found["seconds"] = statistics.median(own)
        found["over_sonnx_q"] = found["seconds"] / facts["sonnx_q"]["seconds"]
        figure = "" if found.get("difference") is None else f" ({found['difference']:.1g})"
        cells = f"{found['seconds'] * 1e3:.3f}", f"{found['over_sonnx_q']:.2f}"
        rows.append((found["runtime"], *cells, found.get("verdict", "") + figure))
    text = table(["runtime"], ["median, ms", "over sonnx_q", "result"], rows)
    return Result(facts, "\n".join([text, *notes]))
