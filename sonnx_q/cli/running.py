"""`sonnx-q run`."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from sonnx_q.cli.terminal import Result
from sonnx_q.errors import UnsupportedError
from sonnx_q.formats.dtypes import Array, is_float
from sonnx_q.graph.files import check_destination, replacing
from sonnx_q.graph.source import Source
from sonnx_q.report.progress import Tracker
from sonnx_q.report.text import table
from sonnx_q.runtime.feed_files import FeedFiles, error_context
from sonnx_q.sonnx.rep import Rep

_VALUES_SHOWN = 6


def run_feeds(
    path: Path,
    paths: Sequence[Path],
    batch_size: int | None,
    output: Path | None,
    threads: int | None,
    precision: str,
    with_values: bool,
) -> Result:
    source = Source(path)
    data = FeedFiles(paths, source.model(inner_types=False), batch_size)
    if output:
        check_destination(output, ".npz", data.files)
    feeds = iter(data)
    first_two = list(islice(feeds, 2))
    rep, facts, rows = Rep(source, threads, precision), [], []
    with ExitStack() as stack, Tracker(None) as tracker:
        archive = output and stack.enter_context(zipfile.ZipFile(stack.enter_context(replacing(output)), "w"))
        for index, feed in enumerate(tracker.track(chain(first_two, feeds), "running")):
            with error_context(feed.source):
                results = dict(zip(rep.output_names, rep.run(feed.inputs), strict=True))
            rows += [(feed.source, name, *_summary(y)) for name, y in results.items()]
            facts.append({"source": feed.source})
            if archive:
                for name, y in results.items():
                    _store(archive, f"{index}/{name}" if len(first_two) > 1 else name, y)
            elif with_values:
                facts[-1]["outputs"] = _for_json(results)
    return Result({"feeds": facts}, table(["feed", "output", "type", "shape", "values"], [], rows))


def _portable(array: Array) -> Array:
    """The same values, in a type that NumPy reads without pickle or ml_dtypes."""
    if array.dtype == object:
        return array.astype(str)
    if array.dtype.isbuiltin == 2:
        return array.astype(np.float32 if is_float(array.dtype) else np.int8)
    return array


def _arrays(key: str, value: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(value, Mapping):
        raise UnsupportedError(f"output {key!r} is a map, which an .npz file cannot hold; use --json")
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _arrays(f"{key}/{index}", item)
    elif value is not None:
        yield key, _portable(np.asarray(value))


def _store(archive: zipfile.ZipFile, name: str, value: Any) -> None:
    for key, array in _arrays(name, value):
        with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
            np.save(file, array, allow_pickle=False)


def _for_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    if value is None:
        return None
    array = _portable(np.asarray(value))
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array.tolist()
    words = np.where(np.isnan(array), "NaN", np.where(array > 0, "Infinity", "-Infinity"))
    return np.where(np.isfinite(array), array.astype(object), words.astype(object)).tolist()


def _summary(value: Any) -> tuple[str, str, str]:
    if not isinstance(value, np.ndarray):
        return ("none", "", "") if value is None else (type(value).__name__, f"[{len(value)}]", "")
    head = _portable(value.flat[:_VALUES_SHOWN]).tolist()
    shown = [f"{x:.5g}" if isinstance(x, float) else repr(x) for x in head]
    element = "string" if value.dtype == object else value.dtype.name
    return element, str(list(value.shape)), " ".join(shown + ["..."] * (value.size > _VALUES_SHOWN))
