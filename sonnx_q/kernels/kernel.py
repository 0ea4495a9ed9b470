"""A native step that is not yet part of a plan."""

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
    eager_threads,
    new_engine,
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

    def __call__(self, *operands: Any, keep_layout: bool = True) -> Any:
        """Run it alone, for its first output. This may raise `Unsupported` or `TooLarge`."""
        engine = new_engine(eager_threads())
        settings = {k: x.packed(engine) if isinstance(x, Weights) else x for k, x in self.settings.items()}
        plan = Plan(engine, len(operands))
        plan.seal([plan.add_step(self.kind, settings, range(len(operands)), 1, None)], keep_layout)
        return plan.run([np.asarray(x) for x in operands])[0]

    def run(self, *operands: Any) -> Any:
        """The same for a caller with no other way to the result, which is in row-major order."""
        try:
            return self(*operands, keep_layout=False)
        except Unsupported as reason:
            raise InputError(str(reason)) from None
        except TooLarge:
            raise InputError("the result is too large to allocate") from None
