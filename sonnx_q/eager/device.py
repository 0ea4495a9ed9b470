"""The one device, which is the CPU, and its random numbers."""

import numpy as np

from sonnx_q.errors import InputError

_RANK_STRIDE = 0x4F1BBCDD  # 2³¹ / φ, so that seeds stay apart even as the float32 attributes of ONNX


class Device:
    """SINGA's device interface. Operators run at once, so there is no graph and nothing to wait for.

    The only one that Tensors take is that of `get_default_device`.

    Example:
        >>> cpu = device.get_default_device()
        >>> cpu.SetRandSeed(7)
        >>> first = tensor.random((2,))
        >>> cpu.SetRandSeed(7)
        >>> tensor.random((2,)) == first
        [1. 1.]
    """

    def __init__(self) -> None:
        self._rank = 0
        self.random = np.random.default_rng()
        self._graph_enabled = False

    def __reduce__(self) -> str:
        return "CPU"

    def __repr__(self) -> str:
        return "CPU"

    def id(self) -> int:
        """-1, which is SINGA's number for the CPU."""
        return -1

    def SetRandSeed(self, seed: int) -> None:
        """Set the `seed` of the initial values of parameters, the random fills of tensors, and dropout."""
        self.random = np.random.default_rng(seed)

    def _next_seed(self) -> int:
        """For one random operator. Ranks that were seeded alike still draw different dropout masks."""
        return (int(self.random.integers(2**31)) + self._rank * _RANK_STRIDE) % 2**31

    def EnableGraph(self, enable: bool) -> None:
        """Only keeps `enable` for `graph_enabled`."""
        self._graph_enabled = bool(enable)

    def graph_enabled(self) -> bool:
        """What `EnableGraph` was last given."""
        return self._graph_enabled

    def ResetGraph(self) -> None:
        """No effect."""

    def Sync(self) -> None:
        """No effect."""

    def SetVerbosity(self, level: int) -> None:
        """No effect at any `level`: SINGA times only its buffered graphs."""

    def SetSkipIteration(self, count: int) -> None:
        """No effect for any `count`: SINGA times only its buffered graphs."""

    def PrintTimeProfiling(self) -> None:
        """No effect: SINGA times only its buffered graphs."""


CPU = Device()


def check_device(device: Device) -> None:
    if device is not CPU:
        raise InputError(f"{device!r} is not a device; expected device.get_default_device()")
