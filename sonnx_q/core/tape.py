"""The record of applied operators, from which gradients and exports are made."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from sonnx_q.core.registry import Operator

recording: ContextVar[bool] = ContextVar("recording", default=True)


@dataclass(eq=False)
class Link:
    op: Operator
    attributes: Mapping[str, Any]


@contextmanager
def no_record() -> Iterator[None]:
    """Operators applied in this block, by this thread, leave no record."""
    token = recording.set(False)
    try:
        yield
    finally:
        recording.reset(token)
