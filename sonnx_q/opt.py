"""SINGA's `opt` module: optimizers, and schedules for their settings."""

from collections.abc import Mapping
from typing import Any, NoReturn, TypeAlias

import numpy as np

from sonnx_q.eager.backward import backward
from sonnx_q.eager.tensor import Tensor, array_from, constant
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import FLOAT32, Array

__all__ = [
    "SGD",
    "AdaGrad",
    "Adam",
    "Constant",
    "DecayScheduler",
    "DistOpt",
    "ExponentialDecay",
    "Optimizer",
    "RMSProp",
]

_VALUES_AT_A_TIME = 2**15  # an update makes many passes, which are cheap while its operands stay in cache


class DecayScheduler:
    """A setting that changes with the step. Subclasses write `call`, which gives a Tensor or a number."""

    def __init__(self, init_value: float) -> None:
        self.init_value = init_value

    def __call__(self, step: Any) -> Tensor:
        return Tensor((1,)).copy_from(self.call(Tensor((1,)).copy_from(step)))

    def call(self, step: Tensor) -> Tensor | float:
        raise UnsupportedError(f"{type(self).__name__} does not define call")


class Constant(DecayScheduler):
    def call(self, step: Tensor) -> float:
        return self.init_value


class ExponentialDecay(DecayScheduler):
    """init_value * decay_rate ** (step / decay_steps), with the exponent rounded down if `staircase`."""

    def __init__(
        self, init_value: float, decay_steps: int, decay_rate: float, staircase: bool = False
    ) -> None:
        super().__init__(init_value)
        self.decay_steps, self.decay_rate, self.staircase = decay_steps, decay_rate, staircase

    def call(self, step: Tensor) -> float:
        periods = float(step) / self.decay_steps
        return self.init_value * self.decay_rate ** (int(periods) if self.staircase else periods)


Setting: TypeAlias = float | DecayScheduler


def _schedule(name: str, setting: Setting) -> DecayScheduler:
    if isinstance(setting, DecayScheduler):
        return setting
    if not isinstance(setting, int | float | np.integer | np.floating) or not setting >= 0:
        raise InputError(f"{name} is {setting!r}; expected a DecayScheduler or a number that is not negative")
    return Constant(float(setting))


class Optimizer:
    """`optimizer(loss)` finds the gradients, applies them, and counts a step."""

    _slots: tuple[str, ...] = ()
    """The names of the arrays that are kept for each parameter."""

    def __init__(self, lr: Setting, dtype: Any = None, weight_decay: Setting = 0) -> None:
        self.lr: Setting = _schedule("lr", lr)
        self.weight_decay = _schedule("weight_decay", weight_decay)
        self.step_counter = Tensor((1,), dtype=np.float64, requires_grad=False)
        self._kept: dict[str, dict[str, Array]] = {slot: {} for slot in self._slots}
        self._keys: dict[Tensor, str] = {}

    @property
    def lr_value(self) -> Tensor:
        return Tensor((1,)).set_value(self._now(self.lr))

    def _now(self, setting: Setting) -> float:
        if type(setting) is Constant:
            return setting.init_value
        return float(setting(self.step_counter) if isinstance(setting, DecayScheduler) else setting)

    def __call__(self, loss: Tensor) -> None:
        self.call(loss)
        self.step()

    def backward_and_update(self, loss: Tensor) -> None:
        self(loss)

    def call(self, loss: Tensor) -> None:
        for parameter, gradient in backward(loss):
            self.update(parameter, gradient)

    def update(self, param: Tensor, grad: Tensor) -> None:
        self.apply(param.name, param, grad)

    def step(self) -> None:
        self.step_counter += 1

    def device_check(self, *inputs: Tensor) -> None:
        """No effect: there is one device."""

    def apply(self, param_name: str | None, param_value: Tensor, param_grad: Tensor) -> None:
        """Update one parameter. Call `step` when all have had their turn."""
        gradient, dtype = array_from(param_grad), param_value.data.dtype
        if gradient.shape != param_value.shape:
            raise InputError(
                f"{param_name!r} has shape {param_value.shape}, but its gradient {gradient.shape}"
            )
        wide = dtype if dtype == np.float64 else FLOAT32
        old, gradient = (x.astype(wide, copy=False).ravel() for x in (param_value.data, gradient))
        kept = self._state_of(param_name, param_value, wide)
        decay, settings, new = self._now(self.weight_decay), self._settings(), np.empty_like(old)
        for start in range(0, old.size, _VALUES_AT_A_TIME):
            part = slice(start, start + _VALUES_AT_A_TIME)
            g = gradient[part] + decay * old[part] if decay else gradient[part]
            np.subtract(old[part], self._change(g, *(x[part] for x in kept), *settings), out=new[part])
        param_value.data = new.reshape(param_value.shape).astype(dtype, copy=False)

    def _state_of(self, name: str | None, parameter: Tensor, dtype: Any) -> list[Array]:
        if parameter not in self._keys:  # layers outside any model all call their weight "W"
            is_free = name is not None and name not in self._keys.values()
            self._keys[parameter] = str(name) if is_free else f"{name or ''}#{len(self._keys)}"
        key = self._keys[parameter]
        for arrays in self._kept.values():
            if key not in arrays:
                arrays[key] = np.zeros(parameter.shape, dtype)
            if arrays[key].shape != parameter.shape:
                raise InputError(
                    f"the optimizer's state for {key!r} has shape {arrays[key].shape}, not {parameter.shape}"
                )
        return [arrays[key].reshape(-1) for arrays in self._kept.values()]

    def _settings(self) -> tuple[float, ...]:
        return ()

    def _change(self, *operands: Any) -> Array:
        """What to subtract, from the gradient, the kept arrays (updated in place) and the settings."""
        raise UnsupportedError(f"{type(self).__name__} does not define apply")

    def get_states(self) -> dict[str, Any]:
        """A copy of the step count and of what is kept for each parameter, by the parameter's name."""
        kept = {
            slot: {key: constant(x.copy()) for key, x in arrays.items()}
            for slot, arrays in self._kept.items()
        }
        return {"step_counter": int(self.step_counter), **kept}

    def set_states(self, states: Mapping[str, Any]) -> None:
        self.step_counter.copy_from(states["step_counter"])
        for slot in self._kept.keys() & states.keys():
            self._kept[slot] = {key: array_from(x).copy() for key, x in states[slot].items()}
        self._keys.clear()


class SGD(Optimizer):
    def __init__(
        self,
        lr: Setting = 0.1,
        momentum: Setting = 0,
        dampening: Setting = 0,
        weight_decay: Setting = 0,
        nesterov: bool = False,
        dtype: Any = None,
    ) -> None:
        self.momentum, self.dampening = _schedule("momentum", momentum), _schedule("dampening", dampening)
        if nesterov and (not self.momentum.init_value or self.dampening.init_value):
            raise InputError("Nesterov's method needs a momentum, and no dampening")
        self.nesterov, self._slots = nesterov, ("moments",) if self.momentum.init_value else ()
        super().__init__(lr, dtype, weight_decay)

    def _settings(self) -> tuple[float, ...]:
        return tuple(map(self._now, (self.lr, self.momentum, self.dampening) if self._slots else (self.lr,)))

    def _change(self, *operands: Any) -> Array:
        if not self._slots:
            g, lr = operands
            return lr * g
        g, moment, lr, momentum, dampening = operands
        moment *= momentum
        moment += (1 - dampening) * g if dampening else g
        return lr * (g + momentum * moment if self.nesterov else moment)


class RMSProp(Optimizer):
    _slots = ("running_average",)

    def __init__(
        self, lr: Setting = 0.1, rho: Setting = 0.9, epsilon: Setting = 1e-8, weight_decay: Setting = 0
    ) -> None:
        super().__init__(lr, weight_decay=weight_decay)
        self.rho, self.epsilon = _schedule("rho", rho), _schedule("epsilon", epsilon)

    def _settings(self) -> tuple[float, ...]:
        return tuple(map(self._now, (self.lr, self.rho, self.epsilon)))

    def _change(self, *operands: Any) -> Array:
        g, average, lr, rho, epsilon = operands
        average *= rho
        average += (1 - rho) * g * g
        return lr * g / np.sqrt(average + epsilon)


class AdaGrad(Optimizer):
    _slots = ("history",)

    def __init__(self, lr: Setting = 0.1, epsilon: Setting = 1e-8, weight_decay: Setting = 0) -> None:
        super().__init__(lr, weight_decay=weight_decay)
        self.epsilon = _schedule("epsilon", epsilon)

    def _settings(self) -> tuple[float, ...]:
        return self._now(self.lr), self._now(self.epsilon)

    def _change(self, *operands: Any) -> Array:
        g, history, lr, epsilon = operands
        history += g * g
        return lr * g / np.sqrt(history + epsilon)


class Adam(Optimizer):
    _slots = ("m", "v")

    def __init__(
        self,
        lr: Setting = 0.1,
        beta_1: Setting = 0.9,
        beta_2: Setting = 0.999,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0,
    ) -> None:
        super().__init__(lr, weight_decay=weight_decay)
        self.beta_1, self.beta_2 = _schedule("beta_1", beta_1), _schedule("beta_2", beta_2)
        self.epsilon = _schedule("epsilon", epsilon)

    def _settings(self) -> tuple[float, ...]:
        """With both corrections of the averages' bias folded into the rate and epsilon."""
        lr, beta_1, beta_2, epsilon = map(self._now, (self.lr, self.beta_1, self.beta_2, self.epsilon))
        count = float(self.step_counter) + 1
        correction = (1 - beta_2**count) ** 0.5
        return lr * correction / (1 - beta_1**count), beta_1, beta_2, epsilon * correction

    def _change(self, *operands: Any) -> Array:
        g, m, v, lr, beta_1, beta_2, epsilon = operands
        m *= beta_1
        m += (1 - beta_1) * g
        v *= beta_2
        v += (1 - beta_2) * g * g
        return lr * m / (np.sqrt(v) + epsilon)


def DistOpt(*arguments: Any, **options: Any) -> NoReturn:
    raise UnsupportedError(
        "DistOpt needs NCCL and GPUs, which sonnx_q does not use; call the optimizer itself"
    )
