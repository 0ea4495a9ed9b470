"""SINGA's `device` module. There is one device: the CPU."""

from typing import Any, NoReturn

from sonnx_q.eager.device import CPU, Device
from sonnx_q.errors import UnsupportedError

__all__ = [
    "Device",
    "create_cpu_device",
    "create_cuda_gpu",
    "create_cuda_gpu_on",
    "create_cuda_gpus",
    "create_cuda_gpus_on",
    "get_default_device",
    "get_num_gpus",
]


def get_default_device() -> Device:
    """The CPU.

    Example:
        >>> device.get_default_device()
        CPU
    """
    return CPU


create_cpu_device = get_default_device


def get_num_gpus() -> int:
    """Always 0.

    Example:
        >>> device.get_num_gpus()
        0
    """
    return 0


def create_cuda_gpu(*arguments: Any, **options: Any) -> NoReturn:
    """Always raises `UnsupportedError`, whatever the `arguments` and `options`.

    Example:
        >>> device.create_cuda_gpu()
        Traceback (most recent call last):
        sonnx_q.errors.UnsupportedError: sonnx_q has no CUDA device; ...
    """
    raise UnsupportedError("sonnx_q has no CUDA device; call device.get_default_device() instead")


create_cuda_gpu_on = create_cuda_gpus = create_cuda_gpus_on = create_cuda_gpu
