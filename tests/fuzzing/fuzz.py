"""Whatever is done to a model, it raises a SonnxError or gives what the NumPy definitions give.

usage: python -m tests.fuzzing.fuzz FIRST COUNT
"""

import copy
import logging
import random
import sys
import tempfile
from pathlib import Path

import numpy as np

import sonnx_q
from sonnx_q.formats.dtypes import is_float
from sonnx_q.graph.nodes import ancestors
from sonnx_q.graph.source import Source
from sonnx_q.ops.interpreter import Interpreter
from sonnx_q.passes.normalize import normalize
from sonnx_q.quantization.qdq_utils import read_calibration_cache
from tests.capped import run_capped
from tests.fuzzing.mutations import damaged, mutate
from tests.fuzzing.seeds import SEEDS

CACHE = "TRT-8501-EntropyCalibration2\r\ninput:0: 3c010a14\n(Unnamed Layer* 1) [Größe]_output: 0\n"


def by_definition_of_live_nodes(model, feed):
    """A plan never runs a node that no output needs, so neither does its oracle."""
    graph = normalize(Source(model).model(inner_types=False))
    live = ancestors(graph.outputs, lambda x: False)
    return Interpreter().evaluate(live, {x: feed[x.name] for x in graph.inputs}, graph.outputs)


def assert_alike(actual, expected):
    """Looser than for sound models: a changed constant may make a sum cancel, or move a tie."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    with np.errstate(all="ignore"):
        got, wanted = actual.astype(np.float64), expected.astype(np.float64)
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-2)
        error = largest * (1e-4 if actual.itemsize > 2 else 3e-2) if is_float(actual.dtype) else 1
        np.testing.assert_allclose(got, wanted, 0, error)


def runs(number, path):
    chance = random.Random(number)
    model, feed = copy.deepcopy(chance.choice(SEEDS))
    if number % 4:
        mutate(model, feed, chance)
    data = model.SerializeToString()
    path.write_bytes(data if number % 4 else damaged(data, chance))
    try:
        rep = sonnx_q.prepare(path, threads=2)
        results = rep.run(feed)
    except sonnx_q.SonnxError:
        return False
    if all(y.size < 10**6 for y in results):
        accepted = {name: rep._ports[name].accept(x) for name, x in feed.items()}
        for actual, expected in zip(results, by_definition_of_live_nodes(path, accepted), strict=True):
            assert_alike(actual, expected)
    return True


def reads(number, path):
    chance = random.Random(number)
    path.write_bytes(damaged(CACHE.encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"])), chance))
    try:
        scales = read_calibration_cache(path)
    except sonnx_q.SonnxError:
        return False
    assert all(name.endswith("_scale") and not np.isnan(scale) for name, scale in scales.items())
    return True


def try_each(target, first, count):
    """The last number printed is the case to blame."""
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        for number in range(int(first), int(first) + int(count)):
            print(number, end=" ", flush=True)
            print("accepted" if globals()[target](number, Path(folder, "fuzzed")) else "refused")


def fuzz(target, first, count):
    """The share of the cases that were not refused."""
    return (
        run_capped(try_each, target.__name__, first, count, seconds=60 + count // 20).count("accepted")
        / count
    )


if __name__ == "__main__":
    for each in (runs, reads):
        print(f"{each.__name__}: {fuzz(each, *map(int, sys.argv[1:])):.0%} accepted, and the rest refused")
