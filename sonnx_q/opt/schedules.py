"""Settings of an optimizer that change with the step."""

import math
from typing import Any, TypeAlias

import numpy as np

from sonnx_q.eager.tensor import Tensor
from sonnx_q.errors import InputError, UnsupportedError


class DecayScheduler:
    """A setting that changes with the step, from `init_value` on. Subclasses write `call`.

    Example:
        >>> class Inverse(opt.DecayScheduler):
        ...     def call(self, step):
        ...         return self.init_value / (1 + step)
        >>> Inverse(0.1)(4)
        [0.02]
    """

    def __init__(self, init_value: float) -> None:
        self.init_value = init_value

    def __call__(self, step: Any) -> Tensor:
        """The value at `step`, as a Tensor of shape (1,)."""
        return Tensor((1,)).copy_from(self.call(Tensor((1,)).copy_from(step)))

    def call(self, step: Tensor) -> Tensor | float:
        """Write this to give the value at `step`, as a Tensor or a number."""
        raise UnsupportedError(f"{type(self).__name__} does not define call")


class Constant(DecayScheduler):
    """Always `init_value`. An optimizer makes one of each plain number.

    Example:
        >>> opt.Constant(0.1)(1000)
        [0.1]
    """

    def call(self, step: Tensor) -> float:
        return self.init_value


class ExponentialDecay(DecayScheduler):
    """`init_value * decay_rate ** (step / decay_steps)`, with the exponent rounded down if `staircase`.

    Example:
        >>> opt.ExponentialDecay(0.1, 100, 0.5)(200)
        [0.025]
    """

    def __init__(
        self, init_value: float, decay_steps: int, decay_rate: float, staircase: bool = False
    ) -> None:
        super().__init__(not_negative("init_value", init_value))
        if not decay_steps > 0:
            raise InputError(f"decay_steps is {decay_steps!r}; expected a positive number")
        self.decay_steps, self.staircase = decay_steps, staircase
        self.decay_rate = not_negative("decay_rate", decay_rate)

    def call(self, step: Tensor) -> float:
        periods = float(step) / self.decay_steps
        return self.init_value * self.decay_rate ** (int(periods) if self.staircase else periods)


Setting: TypeAlias = float | DecayScheduler


class CosineDecay(DecayScheduler):
    """Half a cosine from `init_value` to `final_value`, which is reached at `decay_steps` and then kept.

    Example:
        >>> opt.CosineDecay(0.1, 100)(50)
        [0.05]
    """

    def __init__(self, init_value: float, decay_steps: int, final_value: float = 0.0) -> None:
        super().__init__(not_negative("init_value", init_value))
        self.decay_steps = whole_number("decay_steps", decay_steps, least=1)
        self.final_value = not_negative("final_value", final_value)

    def call(self, step: Tensor) -> float:
        share = (1 + math.cos(math.pi * min(float(step) / self.decay_steps, 1))) / 2
        return self.final_value + share * (self.init_value - self.final_value)


class WarmUp(DecayScheduler):
    """Rises in `warmup_steps` equal steps to the first value of `schedule`, which starts after them.

    Example:
        >>> rate = opt.WarmUp(opt.CosineDecay(0.1, 100), 4)
        >>> rate(0), rate(3), rate(54)
        ([0.025], [0.1], [0.05])
    """

    def __init__(self, schedule: Setting, warmup_steps: int) -> None:
        self.schedule = as_schedule("schedule", schedule)
        self.warmup_steps = whole_number("warmup_steps", warmup_steps, least=0)
        super().__init__(self.schedule.init_value)

    def call(self, step: Tensor) -> float:
        done = float(step)
        if done < self.warmup_steps:
            return float(self.schedule(0)) * (done + 1) / self.warmup_steps
        return float(self.schedule(done - self.warmup_steps))


def not_negative(name: str, value: Any, expected: str = "a number") -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or not value >= 0:
        raise InputError(f"{name} is {value!r}; expected {expected} that is not negative")
    return float(value)


def whole_number(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{name} is {value!r}; expected a whole number from {least} up")
    return int(value)


def as_schedule(name: str, setting: Setting) -> DecayScheduler:
    if isinstance(setting, DecayScheduler):
        return setting
    return Constant(not_negative(name, setting, "a DecayScheduler or a number"))


def described(setting: Any) -> Any:
    """In plain numbers and dicts. A schedule of a program's own is described by those attributes that are."""
    if type(setting) is Constant:
        return float(setting.init_value)
    if not isinstance(setting, DecayScheduler):
        return setting.item() if isinstance(setting, np.generic) else setting
    plain = int | float | np.integer | np.floating | DecayScheduler
    return {
        type(setting).__name__: {k: described(x) for k, x in vars(setting).items() if isinstance(x, plain)}
    }


def restored(description: Any, present: Any) -> Any:
    """The setting that `described` was given. That of a program's own class is `present`, updated."""
    if not isinstance(description, dict):
        return Constant(description) if isinstance(present, DecayScheduler) else description
    [(name, fields)] = description.items()
    if type(present).__name__ != name:
        kinds = {kind.__name__: kind for kind in (ExponentialDecay, CosineDecay, WarmUp)}
        if name not in kinds:
            raise InputError(f"the optimizer had been given a {name}; give it one before loading")
        present = object.__new__(kinds[name])
    for key, field in fields.items():
        before = getattr(present, key, Constant(0) if key == "schedule" else None)
        setattr(present, key, restored(field, before))
    return present
