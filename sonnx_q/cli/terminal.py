"""Results go to stdout; warnings and errors go to stderr, one line each."""

import json
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from sonnx_q.errors import SonnxError

# The library's advice, in the words of the command line.
_AS_FLAGS = {
    "`calibration`, an iterable of feeds,": "calibration data",
    "`calibration`, an iterable of feeds": "calibration data",
    "`activations=False`": "--no-activations",
    "`activations`": "--activations",
    "choose a `file`": "choose one with --file",
    "`prefix`": "--prefix",
    "top_p is": "--top-p is",
    "repetition_penalty is": "--repetition-penalty is",
    "`max_error`": "--max-error",
    "max_error ": "--max-error ",
    "max_size ": "--max-size ",
    "max_size,": "--max-size,",
    "`embeddings`": "--embeddings",
    '"dynamic" finds': "--dynamic finds",
    "`output`": "--output",
    "`calibration`": "calibration data",
    "block_size is": "--block-size is",
    "no block_size": "no --block-size",
    "keep_io_types=True": "--keep-io-types",
    "calibration_data, or data_max=None": "data, or --data-max inf",
}


class Result(NamedTuple):
    """What a command found, for a script and for a person."""

    facts: Any
    text: str


def show(result: Result, as_json: bool) -> None:
    write((json.dumps(result.facts, allow_nan=False) if as_json else result.text) + "\n")


def write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def with_flags(message: str) -> str:
    for in_python, as_flag in _AS_FLAGS.items():
        message = message.replace(in_python, as_flag)
    return message


def say(level: str, message: str) -> None:
    from sonnx_q.report.text import printable  # late, since it brings NumPy and ONNX

    print(f"{level}: {printable(with_flags(message))}", file=sys.stderr)


class _Warnings(logging.Handler):
    """Each is told once, though a file may be read many times."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._told: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._told:
            self._told.add(message)
            say(record.levelname.lower(), message)


@contextmanager
def reporting_errors() -> Iterator[None]:
    """End any failure with a message and a status. A request to stop unwinds, so that drafts are removed."""
    logging.getLogger().addHandler(handler := _Warnings())
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except Exception as error:
        if os.environ.get("SONNX_Q_TRACEBACK"):
            raise
        say("error", _explained(error))
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous)
        logging.getLogger().removeHandler(handler)


def _explained(error: Exception) -> str:
    if isinstance(error, SonnxError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return f"out of memory: {error}".removesuffix(": ")
    return f"{type(error).__name__}: {error} (a fault in sonnx_q; SONNX_Q_TRACEBACK=1 shows where)"
