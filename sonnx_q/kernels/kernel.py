"""A native step that is not yet part of a plan."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.kernels.machine import (
    Engine,
    PackedWeights,
    Plan,
    TooLarge,
    Unsupported,
    eager_engine,
)


@dataclass(frozen=True)
class Weights:
    """A GEMM's constant operand, laid out but not yet packed."""

    settings: dict[str, Any]

    def packed(self, engine: Engine) -> PackedWeights:
        return PackedWeights(engine, self.settings)


@dataclass(frozen=True)
class Kernel:
    kind: str
    settings: dict[str, Any] = field(default_factory=dict)
    """Each must be one that the native step reads."""

    def placed(self, first: int, channels: int) -> "Kernel":
        """A convolution or a pool that writes these channels of a `join_channels`, from `first` on.

        All but the first to do so are given the result of an earlier one, their neighbour.
        """
        return Kernel(self.kind, self.settings | {"place": (first, channels)})

    def __call__(self, *operands: Any, keep_layout: bool = True) -> Any:
        """Run it alone, for its first output. This may raise `Unsupported` or `TooLarge`."""
        return self.many(1, *operands, keep_layout=keep_layout)[0]

    def many(self, count: int, *operands: Any, keep_layout: bool = True) -> list[Any]:
        """The same for `count` outputs. None leaves an operand out."""
        engine = eager_engine()
        settings = {k: x.packed(engine) if isinstance(x, Weights) else x for k, x in self.settings.items()}
        given, places = [np.asarray(x) for x in operands if x is not None], itertools.count()
        plan = Plan(engine, len(given))
        first = plan.add_step(
            self.kind, settings, [-1 if x is None else next(places) for x in operands], count, None
        )
        plan.seal(range(first, first + count), keep_layout)
        return plan.run(given)

    def run(self, *operands: Any) -> Any:
        """The same for a caller with no other way to the result, which is in row-major order."""
        try:
            return self(*operands, keep_layout=False)
        except Unsupported as reason:
            raise InputError(str(reason)) from None
        except TooLarge:
            raise InputError("the result is too large to allocate") from None
