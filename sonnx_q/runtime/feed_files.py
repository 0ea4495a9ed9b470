"""The one reader of feeds: from files, folders, iterables and other tools' calibration readers."""

import logging
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import is_float, is_float_tensor
from sonnx_q.runtime.data_formats import Samples, numbers_in, read_json, read_npy, read_npz, read_pb
from sonnx_q.runtime.feeds import Port, by_name

FEED_SUFFIXES = (".npz", ".npy", ".pb", ".json")
_KINDS = ".npz, .npy, .pb or .json"
_logger = logging.getLogger("sonnx_q.feeds")


class Feed(NamedTuple):
    source: str
    inputs: dict[str, Any]


@contextmanager
def error_context(source: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def read_feeds(data: Any, model: ir.Model, what: str) -> Iterator[dict[str, Any]]:
    """Each checked feed in a caller's `data`, of which there must be one. It is read once, lazily.

    That is a feed, a path, an iterable of either, or a reader with `get_next`. `what` names it in errors.
    """
    ports = {str(x.name): Port(x) for x in model.graph.inputs if x.const_value is None}
    takes_text = [port.dtype for port in ports.values()] == [np.dtype(object)]
    count = 0
    for item in _items(data, what):
        is_path = isinstance(item, os.PathLike) or (
            isinstance(item, str) and (item is data or not takes_text)
        )
        feeds = (
            FeedFiles(_archives_at(Path(item)), model, None, advises=False).inputs() if is_path else [item]
        )
        for feed in feeds:
            with error_context(f"feed {count} of {what}"):
                given = by_name(feed, ports, list(ports))
                yield {name: port.accept(given[name]) for name, port in ports.items()}
            count += 1
    if not count:
        raise InputError(f"{what} is empty; expected feeds for {', '.join(map(repr, ports))}")


def _items(data: Any, what: str) -> Iterable[Any]:
    if isinstance(data, str | os.PathLike | Mapping) or hasattr(data, "__array__"):
        return [data]
    if hasattr(data, "get_next"):  # the calibration readers of ONNX Runtime and ModelOpt
        return iter(data.get_next, None)
    if isinstance(data, bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise InputError(f"{what} is a {type(data).__name__}; expected an iterable of feeds, or a path")
    return data


def _archives_at(path: Path) -> list[Path]:
    """A program's folder of .npz files may hold others, such as labels, that are no feeds."""
    return sorted(path.glob("*.npz"), key=_counting_order) or [path]


class FeedFiles:
    """Checked feeds for a model. Files are read one at a time, whenever it is iterated.

    With `advises`, errors may name the command line's flags.
    """

    def __init__(
        self, paths: Sequence[Path], model: ir.Model, batch_size: int | None, advises: bool = True
    ) -> None:
        self._ports = {str(x.name): Port(x) for x in model.graph.inputs}
        self._required = [name for name, port in self._ports.items() if not port.has_default]
        self._advises = advises and batch_size is None
        self._batch_size, self._rounded = batch_size, set[str]()
        found = [(file, file.parent if path.is_dir() else None) for path in paths for file in _files_at(path)]
        self.files, self._folders = [file for file, _ in found], [folder for _, folder in found]
        if batch_size and not paths:
            raise InputError("--batch-size cuts up data, but none was given")

    def __iter__(self) -> Iterator[Feed]:
        if not self.files:
            if self._required:
                raise InputError(f"no data was given; the model takes {', '.join(self._required)}")
            yield Feed("no inputs", {})
        for whole in self._gathered():
            with error_context(whole.source):
                by_name(whole.inputs, self._ports, self._required)
            for source, inputs in self._batches(whole):
                with error_context(source):
                    accepted = {name: self._accept(self._ports[name], x) for name, x in inputs.items()}
                yield Feed(source, accepted)

    def inputs(self) -> Iterator[dict[str, Any]]:
        return (feed.inputs for feed in self)

    def _gathered(self) -> Iterator[Feed]:
        """Files of one input each add up to a feed, which ends with their folder or at a repeated input."""
        parts: dict[str, tuple[Path, Any]] = {}
        for file, folder, previous in zip(self.files, self._folders, [None, *self._folders], strict=False):
            found = self._read(file)
            if parts and (isinstance(found, list) or found[0] in parts or folder != previous):
                yield _joined(parts)
                parts = {}
            if isinstance(found, list):
                yield from found
            else:
                parts[found[0]] = file, found[1]
        if parts:
            yield _joined(parts)

    def _read(self, file: Path) -> list[Feed] | tuple[str, Any]:
        """Whole feeds, or the name and value of one input."""
        match file.suffix.lower():
            case ".npy":
                return self._input_for(file), read_npy(file, in_parts=self._batch_size is not None)
            case ".pb":
                return read_pb(file, lambda stored: self._ports[self._input_for(file, stored)])
            case ".json":
                return self._from_json(file)
        arrays = read_npz(file)
        if list(arrays) == [f"arr_{i}" for i in range(len(self._required))]:  # saved without names
            arrays = dict(zip(self._required, arrays.values(), strict=True))
        return [Feed(str(file), arrays)]

    def _from_json(self, file: Path) -> list[Feed] | tuple[str, Any]:
        document = read_json(file)
        if isinstance(document, dict):
            return [Feed(str(file), document)]
        if isinstance(document, list) and document and all(isinstance(item, dict) for item in document):
            return [Feed(f"{file}[{i}]", item) for i, item in enumerate(document)]
        return self._input_for(file), document

    def _input_for(self, file: Path, stored: str = "") -> str:
        if named := [name for name in (stored, file.stem) if name in self._ports]:
            return named[0]
        if len(self._required) == 1:
            return self._required[0]
        if (numbered := re.fullmatch(r"input_(\d+)", file.stem)) and int(numbered[1]) < len(self._required):
            return self._required[int(numbered[1])]
        raise InputError(f"{file} holds one input; name the file after it: {', '.join(self._required)}")

    def _batches(self, feed: Feed) -> Iterator[Feed]:
        if self._batch_size is None:
            yield feed
            return
        cut = {n: x for n, x in feed.inputs.items() if isinstance(x, list | Samples) or np.ndim(x)}
        counts = {name: len(x) for name, x in cut.items()}
        if len({*counts.values()}) != 1 or not (count := max(counts.values())):
            raise InputError(f"{feed.source}: --batch-size needs inputs with equally many samples: {counts}")
        for start in range(0, count, self._batch_size):
            stop = min(start + self._batch_size, count)
            yield Feed(
                f"{feed.source}[{start}:{stop}]", feed.inputs | {n: x[start:stop] for n, x in cut.items()}
            )

    def _accept(self, port: Port, x: Any) -> Any:
        """Floats are rounded to the input's type, since a file may be unable to hold that type."""
        if port.dtype is not None and port.dtype.kind != "O" and not isinstance(x, np.ndarray):
            x = numbers_in(x, port.name)
        if port.dtype is not None and is_float(port.dtype) and is_float_tensor(x) and x.dtype != port.dtype:
            with np.errstate(all="ignore"):
                given, x = x, x.astype(port.dtype)
            if not np.array_equal(np.isfinite(given), np.isfinite(x)):
                raise InputError(f"input {port.name!r} has values that overflow {port.dtype}")
            if self._rounded.isdisjoint([port.name]) and not np.array_equal(given, x, equal_nan=True):
                _logger.warning("input %r is rounded from %s to %s", port.name, given.dtype, port.dtype)
                self._rounded.add(port.name)
        try:
            return port.accept(x)
        except InputError as error:
            if self._advises and _is_a_stack(x, port):
                raise InputError(f"{error}; --batch-size cuts it into feeds") from error
            raise


def _is_a_stack(x: Any, port: Port) -> bool:
    if not (isinstance(x, np.ndarray) and port.shape is not None and x.ndim == len(port.shape) > 0):
        return False
    return isinstance(port.shape[0], int) and len(x) > port.shape[0] > 0


def _joined(parts: dict[str, tuple[Path, Any]]) -> Feed:
    return Feed(", ".join(str(file) for file, _ in parts.values()), {n: x for n, (_, x) in parts.items()})


def _files_at(path: Path) -> list[Path]:
    if path.is_dir():
        folders = [path, *sorted((x for x in _visible(path) if x.is_dir()), key=_counting_order)]
        if files := [file for folder in folders for file in _data_in(folder)]:
            return files
        raise InputError(f"{path} holds no {_KINDS} file")
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    if path.suffix.lower() not in FEED_SUFFIXES and not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not data; expected an {_KINDS} file, or a folder of them")
    return [path]


def _visible(folder: Path) -> Iterable[Path]:
    return (x for x in folder.iterdir() if not x.name.startswith("."))


def _data_in(folder: Path) -> list[Path]:
    """ONNX's test data keeps expected outputs beside the inputs."""
    files = (x for x in _visible(folder) if x.suffix.lower() in FEED_SUFFIXES and not x.is_dir())
    return sorted((x for x in files if not re.fullmatch(r"output_\d+\.pb", x.name)), key=_counting_order)


def _counting_order(path: Path) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.name))]
