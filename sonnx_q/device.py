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
    return CPU


create_cpu_device = get_default_device


def get_num_gpus() -> int:
    return 0


def create_cuda_gpu(*arguments: Any, **options: Any) -> NoReturn:
    raise UnsupportedError("sonnx_q has no CUDA device; call device.get_default_device() instead")


create_cuda_gpu_on = create_cuda_gpus = create_cuda_gpus_on = create_cuda_gpu
