"""SINGA 3.0's `module`, which later releases replaced with `model`."""

from typing import Any

from sonnx_q.eager.device import Device, check_device
from sonnx_q.errors import UnsupportedError
from sonnx_q.model import Model

__all__ = ["Module"]


class Module(Model):
    """Write `forward`, `loss` and `optim`. Unlike a Model's, a call runs `forward` in training too.

    Example:
        >>> class Line(module.Module):
        ...     def forward(self, x):
        ...         return w * x
        ...     def loss(self, y, target):
        ...         return autograd.mse_loss(y, target)
        ...     def optim(self, loss):
        ...         opt.SGD(0.5)(loss)
        >>> net = Line()
        >>> net.train()
        >>> net.optim(net.loss(net(1.0), [0, 0]))
        >>> w
        [0.5 1. ]
    """

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """`forward` with `inputs` and `options`."""
        return self.forward(*inputs, **options)

    def loss(self, *arguments: Any, **options: Any) -> Any:
        """Write this to give the loss, from any `arguments` and `options`."""
        raise UnsupportedError(f"{type(self).__name__} does not define loss")

    def optim(self, *arguments: Any, **options: Any) -> Any:
        """Write this to update the parameters, from any `arguments` and `options`."""
        raise UnsupportedError(f"{type(self).__name__} does not define optim")

    def on_device(self, device: Device) -> None:
        """Only checks that `device` is the CPU."""
        check_device(device)
