"""Providers, logging, and ONNX Runtime's other calls that concern the whole process."""

import logging
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sonnx_q.kernels.machine import instruction_set
from sonnx_q.ops.random import seed_process
from sonnx_q.ort import errors

CPU = "CPUExecutionProvider"
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
_logger, _level_lock = logging.getLogger("sonnx_q"), threading.Lock()


def get_version_string() -> str:
    """The release of ONNX Runtime whose API this follows. It is also `__version__`.

    Example:
        >>> ort.get_version_string() == ort.__version__
        True
    """
    return "1.32.0"


def get_build_info() -> str:
    """A line that names sonnx_q and its instruction set, by which a program can tell what it runs on.

    Example:
        >>> ort.get_build_info()
        'sonnx_q, with kernels for ...'
    """
    return f"sonnx_q, with kernels for {instruction_set()}"


def get_device() -> str:
    """Always "CPU".

    Example:
        >>> ort.get_device()
        'CPU'
    """
    return "CPU"


def get_available_providers() -> list[str]:
    """Always `["CPUExecutionProvider"]`.

    Example:
        >>> session = ort.InferenceSession("model.onnx", providers=ort.get_available_providers())
    """
    return [CPU]


def get_all_providers() -> list[str]:
    """The same as `get_available_providers`.

    Example:
        >>> ort.get_all_providers()
        ['CPUExecutionProvider']
    """
    return [CPU]


def check_providers(providers: Any, provider_options: Any) -> None:
    """Others give way to the CPU with a warning, as in a build of ONNX Runtime that lacks them."""
    if providers is not None and (isinstance(providers, str) or not isinstance(providers, Sequence)):
        raise TypeError(f"providers is {providers!r}; expected a list")
    if providers and provider_options is not None and len(providers) != len(provider_options):
        raise errors.error("providers and provider_options differ in length", errors.InvalidArgument)
    for provider in providers or ():
        if (name := provider[0] if isinstance(provider, tuple) else provider) != CPU:
            warnings.warn(f"provider {name!r} is not available; sonnx_q runs on {CPU}", stacklevel=3)


def _level(severity: int) -> int:
    if severity not in range(len(_LEVELS)):
        raise errors.BindingError(f"the severity is {severity!r}; expected 0 (verbose) to 4 (fatal)")
    return _LEVELS[severity]


def set_default_logger_severity(severity: int) -> None:
    """Set the level of the logger "sonnx_q".

    Args:
        severity: 0 is verbose, 1 information, 2 warnings, 3 errors and 4 fatal errors.

    Raises:
        RuntimeError: For any other number.

    Example:
        >>> ort.set_default_logger_severity(3)
    """
    _logger.setLevel(_level(severity))


@contextmanager
def logging_at(severity: int) -> Iterator[None]:
    """A negative one leaves the default."""
    if severity < 0:
        yield
        return
    with _level_lock:  # or overlapping loads would restore each other's levels
        before = _logger.level
        _logger.setLevel(_level(severity))
        try:
            yield
        finally:
            _logger.setLevel(before)


def set_default_logger_verbosity(verbosity: int) -> None:
    """Does nothing: there are no degrees of `verbosity` below severity 0.

    Example:
        >>> ort.set_default_logger_verbosity(1)
    """


def disable_telemetry_events() -> None:
    """Does nothing: sonnx_q has no telemetry.

    Example:
        >>> ort.disable_telemetry_events()
    """


def enable_telemetry_events() -> None:
    """Does nothing: sonnx_q has no telemetry.

    Example:
        >>> ort.enable_telemetry_events()
    """


def preload_dlls(*args: Any, **kwargs: Any) -> None:
    """Does nothing, whatever `args` and `kwargs` are: they name libraries for GPUs.

    Example:
        >>> ort.preload_dlls(cuda=False)
    """


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Does nothing with `intra_op_num_threads` and `inter_op_num_threads`: all sessions share one pool.

    Example:
        >>> ort.set_global_thread_pool_sizes(2, 1)
    """


def set_seed(seed: int) -> None:
    """Seed the random operators of later sessions, where they have no seed of their own.

    The same sessions and runs then give the same numbers, though not ONNX Runtime's.

    Args:
        seed: Any integer.

    Example:
        >>> ort.set_seed(0)
    """
    seed_process(seed)
