"""A native step that is not yet part of a plan."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.kernels.machine import (
    Engine,
    PackedWeights,
    Plan,
    Setup,
    TooLarge,
    Unsupported,
    eager_engine,
    eager_setup,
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
        layout = eager_setup(), tuple(x is not None for x in operands), count, keep_layout
        if any(isinstance(x, Weights | PackedWeights | np.ndarray) for x in self.settings.values()):
            plan = _plan(self.kind, self.settings.items(), *layout)
        else:
            settings = ((k, tuple(x) if isinstance(x, list) else x) for k, x in self.settings.items())
            plan = _kept_plan(self.kind, tuple(settings), *layout)
        return plan.run([np.asarray(x) for x in operands if x is not None])

    def run(self, *operands: Any) -> Any:
        """The same for a caller with no other way to the result, which is in row-major order."""
        try:
            return self(*operands, keep_layout=False)
        except Unsupported as reason:
            raise InputError(str(reason)) from None
        except TooLarge:
            raise InputError("the result is too large to allocate") from None


def _plan(
    kind: str,
    settings: Iterable[tuple[str, Any]],
    setup: Setup,
    is_given: tuple[bool, ...],
    count: int,
    keep_layout: bool,
) -> Plan:
    engine, places = eager_engine(setup), itertools.count()
    packed = {k: x.packed(engine) if isinstance(x, Weights) else x for k, x in settings}
    plan = Plan(engine, sum(is_given))
    first = plan.add_step(kind, packed, [next(places) if given else -1 for given in is_given], count, None)
    plan.seal(range(first, first + count), keep_layout)
    return plan


# Building a step takes as long as running a small one. One with no array in its settings holds none.
_kept_plan = lru_cache(512)(_plan)
