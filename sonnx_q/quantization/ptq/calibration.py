"""Calibration data on disk, and the work on it spread over an executor."""

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import is_float
from sonnx_q.graph.spool import Spool

Result = TypeVar("Result")
_FEEDS_A_CHUNK = 8
_BYTES_A_CHUNK = 4 << 20
_MOST_TASKS_OUT = 8


class Calibration:
    """Holds feeds, and values computed from them, in chunks: one chunk is what one task works on.

    The caller's iterable is read once, so it may be a generator.
    """

    def __init__(self, feeds: Iterable[Mapping[str, Any]], spool: Spool, executor: Executor | None) -> None:
        self._spool, self._executor = spool, executor
        self.sizes: list[int] = []
        """How many feeds each chunk has."""
        self.measured: dict[tuple[Any, int, str | None], Any] = {}
        """The statistics of the float model's values."""
        self.is_empty = True
        for chunk in _chunked(feeds):
            self.input_names = list(chunk[0])
            for name in self.input_names:
                self.put(name, self.chunks, [feed[name] for feed in chunk])
            self.sizes.append(len(chunk))
            self.is_empty &= all(getattr(x, "size", 1) == 0 for feed in chunk for x in feed.values())

    @property
    def chunks(self) -> int:
        return len(self.sizes)

    def __len__(self) -> int:
        return sum(self.sizes)

    def put(self, key: Hashable, chunk: int, values: list[Any]) -> None:
        self._spool[key, chunk] = values

    def get(self, key: Hashable, chunk: int) -> list[Any]:
        return self._spool[key, chunk]

    def drop(self, key: Hashable) -> None:
        for chunk in range(self.chunks):
            del self._spool[key, chunk]

    def feed(self, number: int) -> dict[str, Any]:
        chunk, place = [(chunk, i) for chunk, size in enumerate(self.sizes) for i in range(size)][number]
        return {name: self.get(name, chunk)[place] for name in self.input_names}

    def map(self, task: Callable[..., Result], arguments: Iterable[tuple[Any, ...]]) -> Iterator[Result]:
        """Results in order, so that sums do not depend on the executor. Few are held at any time."""
        if self._executor is None:
            yield from itertools.starmap(task, arguments)
            return
        out: deque[Future[Result]] = deque()
        try:
            for given in arguments:
                out.append(self._executor.submit(task, *given))
                if len(out) == _MOST_TASKS_OUT:
                    yield out.popleft().result()
            while out:
                yield out.popleft().result()
        finally:
            for future in out:
                future.cancel()


def _chunked(feeds: Iterable[Mapping[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    chunk: list[dict[str, Any]] = []
    size = 0
    for index, feed in enumerate(feeds):
        # Loaders reuse their buffers.
        arrays = {name: x.copy() for name, x in feed.items() if isinstance(x, np.ndarray)}
        for name, x in arrays.items():
            if is_float(x.dtype) and np.isnan(x).any():
                raise InputError(f"input {name!r} holds NaN in calibration feed {index}")
            size += x.nbytes
        chunk.append({**feed, **arrays})
        if len(chunk) == _FEEDS_A_CHUNK or size >= _BYTES_A_CHUNK:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
