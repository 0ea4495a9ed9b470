"""NumPy functions that hand large float32 operands to a native kernel, which is threaded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

import numpy as np

from sonnx_q.kernels.machine import Unsupported

Result = TypeVar("Result")
_threshold: ContextVar[float] = ContextVar("_threshold", default=2**16)
"""In elements of the largest operand. Below it, NumPy is done before a step is built."""


@contextmanager
def dispatch_threshold(size: float) -> Iterator[None]:
    """With infinity, this thread computes by the definitions alone, as a reference for the kernels must."""
    token = _threshold.set(size)
    try:
        yield
    finally:
        _threshold.reset(token)


def is_worth_a_kernel(size: int) -> bool:
    """The one gate between a NumPy definition and native code."""
    return size >= _threshold.get()


def _are_large_float32(arguments: tuple[Any, ...], size_factor: int) -> bool:
    largest = -1
    for x in arguments:
        if isinstance(x, (np.ndarray, np.generic)):
            if x.dtype != np.float32:
                return False
            largest = max(largest, x.size)
    return is_worth_a_kernel(largest // size_factor)


def dispatches_to(
    kernel: Callable[..., Result], size_factor: int = 1
) -> Callable[[Callable[..., Any]], Callable[..., Result]]:
    """`kernel` takes the function's arguments, and agrees with it to rounding or raises `Unsupported`.

    It pays only for operands that are `size_factor` times as large as usual.
    """

    def decorate(definition: Callable[..., Any]) -> Callable[..., Result]:
        @wraps(definition)
        def either(*arguments: Any, **options: Any) -> Result:
            if _are_large_float32(arguments, size_factor):
                with suppress(Unsupported, MemoryError):
                    return kernel(*arguments, **options)
            return definition(*arguments, **options)

        return either

    return decorate
