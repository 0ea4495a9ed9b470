"""SINGA 3.0's `module`, which later releases replaced with `model`."""

from typing import Any

from sonnx_q.eager.device import Device, check_device
from sonnx_q.errors import UnsupportedError
from sonnx_q.model import Model

__all__ = ["Module"]


class Module(Model):
    """Write `forward`, `loss` and `optim`. Unlike a Model's, a call runs `forward` in training too."""

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.forward(*inputs, **options)

    def loss(self, *arguments: Any, **options: Any) -> Any:
        raise UnsupportedError(f"{type(self).__name__} does not define loss")

    def optim(self, *arguments: Any, **options: Any) -> Any:
        raise UnsupportedError(f"{type(self).__name__} does not define optim")

    def on_device(self, device: Device) -> None:
        check_device(device)
