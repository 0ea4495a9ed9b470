"""What every optimizer shares: its steps, clipping, accumulation, and what it keeps for each parameter."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from sonnx_q.eager.backward import backward
from sonnx_q.eager.tensor import Tensor, array_from, constant
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import FLOAT32, Array, DType
from sonnx_q.kernels.formulas import fused
from sonnx_q.opt.schedules import (
    Constant,
    DecayScheduler,
    Setting,
    as_schedule,
    described,
    restored,
    whole_number,
)

Gradients: TypeAlias = dict[Tensor, Array]

_VALUES_AT_A_TIME = 2**15  # their squares stay in cache
_SETTINGS = (
    "lr",
    "weight_decay",
    "momentum",
    "dampening",
    "rho",
    "beta_1",
    "beta_2",
    "epsilon",
    "_clip_norm",
    "_accumulate",
)


def wide_type(parameter: Tensor) -> DType:
    return parameter.data.dtype if parameter.data.dtype == np.float64 else FLOAT32


def _checked(name: str | None, parameter: Tensor, gradient: Tensor) -> Array:
    values = array_from(gradient)
    if values.shape != parameter.shape:
        raise InputError(f"{name!r} has shape {parameter.shape}, but its gradient {values.shape}")
    return values.astype(wide_type(parameter), copy=False)


def _global_norm(arrays: Iterable[Array]) -> float:
    """In float64, where no square overflows, and without BLAS, whose sums depend on its threads."""
    flat = (x.ravel() for x in arrays)
    parts = (x[at : at + _VALUES_AT_A_TIME] for x in flat for at in range(0, x.size, _VALUES_AT_A_TIME))
    return math.sqrt(math.fsum(np.square(part, dtype=np.float64).sum() for part in parts))


@fused
def _updated(
    rule: Callable[..., tuple[Array, ...]], decay: float, shrinking: float, old: Array, g: Array, *others: Any
) -> tuple[Array, ...]:
    *kept, change = rule(g + decay * old if decay else g, *others)
    return *kept, old - (change + shrinking * old if shrinking else change)


class Optimizer:
    """The base of the optimizers. `optimizer(loss)` finds the gradients, applies them, and counts a step.

    Args:
        lr: The learning rate.
        dtype: Not used: updates are computed in float32, or in float64 for such a parameter.
        weight_decay: So much of a parameter is added to its gradient.
        clip_norm: A step's gradients are scaled down, all by one factor, if their joint norm is larger.
        accumulate: A step is so many calls, and applies the mean of their gradients.

    Attributes:
        step_counter: The steps taken, as a Tensor.
        gradient_norm: That of the last step, before it was clipped. It is computed only with `clip_norm`.

    Example:
        >>> autograd.training = True
        >>> optimizer = opt.SGD(lr=1, clip_norm=1)
        >>> optimizer(autograd.reduce_sum(w * [3, 4]))
        >>> optimizer.gradient_norm, w
        (5.0, [0.4 1.2])
    """

    _slots: tuple[str, ...] = ()
    """The names of the arrays that are kept for each parameter."""
    _decouples_decay = False
    _clip_norm: float | None = None
    _accumulate = 1
    gradient_norm: float | None = None
    _batches = 0
    _reduce: Callable[[Gradients], Gradients] | None = None
    """What `DistOpt` does to the gradients of a step."""
    _is_applying = False
    _first_settings: dict[str, Any] | None = None

    def __init__(
        self,
        lr: Setting,
        dtype: Any = None,
        weight_decay: Setting = 0,
        *,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> None:
        if clip_norm is not None and not (isinstance(clip_norm, int | float | np.number) and clip_norm > 0):
            raise InputError(f"clip_norm is {clip_norm!r}; expected None or a positive number")
        self.lr: Setting = as_schedule("lr", lr)
        self.weight_decay = as_schedule("weight_decay", weight_decay)
        self._clip_norm, self._accumulate = clip_norm, whole_number("accumulate", accumulate, least=1)
        self.step_counter = Tensor((1,), dtype=np.float64, requires_grad=False)
        self._kept: dict[str, dict[str, Array]] = {slot: {} for slot in self._slots}
        self._keys: dict[Tensor, str] = {}
        self._sums: dict[str, Array] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_sums": {}} | state)  # which the first release's pickles lack

    @property
    def lr_value(self) -> Tensor:
        """The learning rate at the present step."""
        return Tensor((1,)).set_value(self._now(self.lr))

    def _now(self, setting: Setting) -> float:
        if type(setting) is Constant:
            return setting.init_value
        return float(setting(self.step_counter) if isinstance(setting, DecayScheduler) else setting)

    def __call__(self, loss: Tensor) -> None:
        """`call(loss)`, and then `step()`."""
        self.call(loss)
        self.step()

    def backward_and_update(self, loss: Tensor) -> None:
        """The same as `optimizer(loss)`."""
        self(loss)

    def call(self, loss: Tensor) -> None:
        """`update` each parameter that `loss` depends on, without counting a step."""
        for parameter, gradient in backward(loss):
            self.update(parameter, gradient)

    @property
    def _waits_for_step(self) -> bool:
        return (
            self._clip_norm is not None
            or self._accumulate > 1
            or self._batches > 0
            or self._reduce is not None
        )

    def update(self, param: Tensor, grad: Tensor) -> None:
        """Apply `grad` to `param` or, with clipping or accumulation, keep it for `step`."""
        if not self._waits_for_step:
            self.apply(param.name, param, grad)
            return
        key, values = self._key_of(param.name, param), _checked(param.name, param, grad)
        self._sums[key] = self._sums[key] + values if key in self._sums else values

    def step(self) -> None:
        """End a batch. If that ends a step, apply what was kept, and count it.

        Raises:
            InputError: If, with `clip_norm`, a gradient is NaN or infinite. No parameter has changed then.
        """
        if self._first_settings is None:
            self._first_settings = self._described()
        if self._waits_for_step:
            self._batches += 1
            if self._batches < self._accumulate:
                return
            self._apply_together(self._take_means())
        self.step_counter += 1

    def _take_means(self) -> Gradients:
        parameters = {key: x for x, key in self._keys.items()}
        sums, count, self._sums, self._batches = self._sums, self._batches, {}, 0
        if lost := sums.keys() - parameters.keys():
            raise InputError(
                f"set_states gave a gradient for {min(lost)!r}, which no batch since has reached; "
                "resume with the model's load_states"
            )
        return {parameters[key]: x / count if count > 1 else x for key, x in sums.items()}

    def _apply_together(self, gradients: Gradients) -> None:
        if self._reduce is not None:
            gradients = self._reduce(gradients)
        factor = 1.0
        if self._clip_norm is not None:
            self.gradient_norm = norm = _global_norm(gradients.values())
            if not math.isfinite(norm):
                name = next((x.name for x, g in gradients.items() if not np.isfinite(g).all()), None)
                raise InputError(f"the gradient of {name!r} is NaN or infinite; no parameter has changed")
            factor = float(self._clip_norm) / max(norm, float(self._clip_norm))
        self._is_applying = True
        try:
            for x, gradient in gradients.items():
                self.apply(x.name, x, constant(np.asarray(gradient if factor == 1 else gradient * factor)))
        finally:
            self._is_applying = False

    def device_check(self, *inputs: Tensor) -> None:
        """No effect on `inputs`: there is one device."""

    def apply(self, param_name: str | None, param_value: Tensor, param_grad: Tensor) -> None:
        """Update `param_value` by `param_grad`, and keep its state under `param_name`.

        Call `step` when all parameters have had their turn.

        Raises:
            InputError: If the optimizer clips or accumulates, which takes `update`.
        """
        if self._waits_for_step and not self._is_applying:
            raise InputError("apply can neither clip nor accumulate; call update(param, grad) in its place")
        gradient = _checked(param_name, param_value, param_grad)
        old = param_value.data.astype(gradient.dtype, copy=False)
        key = self._key_of(param_name, param_value)
        kept = self._state_of(key, param_value, gradient.dtype)
        decay = self._now(self.weight_decay)
        decay, shrinking = (0, decay * self._now(self.lr)) if self._decouples_decay else (decay, 0)
        *kept, new = _updated(self._rule, decay, shrinking, old, gradient, *kept, *self._settings())
        for arrays, array in zip(self._kept.values(), kept, strict=True):
            arrays[key] = np.asarray(array)
        param_value.data = np.asarray(new, param_value.data.dtype, order="C")

    def _key_of(self, name: str | None, parameter: Tensor) -> str:
        if parameter not in self._keys:
            taken = set(self._keys.values())
            if name is None or name in taken:  # layers outside any model all call their weight "W"
                stem = f"{name or ''}#"
                loaded = (
                    key for key in itertools.chain(*self._kept.values(), self._sums) if key.startswith(stem)
                )
                unused = (f"{stem}{number}" for number in itertools.count(len(taken)))
                name = next(key for key in itertools.chain(loaded, unused) if key not in taken)
            self._keys[parameter] = str(name)
        return self._keys[parameter]

    def _state_of(self, key: str, parameter: Tensor, dtype: Any) -> list[Array]:
        for arrays in self._kept.values():
            if key not in arrays:
                arrays[key] = np.zeros(parameter.shape, dtype)
            if arrays[key].shape != parameter.shape:
                raise InputError(
                    f"the optimizer's state for {key!r} has shape {arrays[key].shape}, not {parameter.shape}"
                )
        return [arrays[key] for arrays in self._kept.values()]

    def _settings(self) -> tuple[float, ...]:
        return ()

    def _rule(self, *operands: Any) -> tuple[Array, ...]:
        """From the gradient, the kept arrays and the settings: the new kept arrays, and what to subtract."""
        raise UnsupportedError(f"{type(self).__name__} does not define apply")

    def get_states(self) -> dict[str, Any]:
        """A copy of the step count and of what is kept for each parameter, by the parameter's name."""
        groups = self._kept | ({"gradient_sums": self._sums} if self._batches else {})
        kept = {
            slot: {key: constant(x.copy()) for key, x in arrays.items()} for slot, arrays in groups.items()
        }
        return {"step_counter": int(self.step_counter), **kept} | (
            {"batches": self._batches} if self._batches else {}
        )

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Go on from `states`, which `get_states` gave."""
        self.step_counter.copy_from(states["step_counter"])
        for slot in self._kept.keys() & states.keys():
            self._kept[slot] = {key: array_from(x).copy() for key, x in states[slot].items()}
        self._sums = {key: array_from(x).copy() for key, x in states.get("gradient_sums", {}).items()}
        self._batches = int(states.get("batches", 0))
        self._keys.clear()

    def _described(self) -> dict[str, Any]:
        given = {name: getattr(self, name, None) for name in _SETTINGS}
        return {
            name: described(x)
            for name, x in given.items()
            if isinstance(x, int | float | np.number | DecayScheduler)
        }

    def _snapshot(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """All that resuming needs. `tensors` names the parameters, as `_resume` will find them."""
        return {
            "kind": type(self).__name__,
            "states": self.get_states(),
            "keys": {name: self._keys[x] for name, x in tensors.items() if x in self._keys},
            "settings": self._described(),
            "first_settings": self._first_settings,
        }

    def _resume(self, saved: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """A setting that the program changed on its way comes back, unless it now starts with another."""
        advice = "pass resume=False to load only the model's states"
        if saved["kind"] != type(self).__name__:
            warnings.warn(
                f"the checkpoint has the state of {saved['kind']}, which {type(self).__name__} cannot take; "
                f"{advice}",
                stacklevel=4,
            )
            return
        own, first = self._described(), saved["first_settings"] or saved["settings"]
        for name, setting in saved["settings"].items():
            if own.get(name) == setting:
                continue
            if own.get(name) == first.get(name):
                setattr(self, name, restored(setting, getattr(self, name, None)))
            else:
                warnings.warn(
                    f"the optimizer resumes with its own {name.lstrip('_')}, {own.get(name)}, "
                    f"and not {setting}; {advice}",
                    stacklevel=4,
                )
        self._first_settings = self._first_settings or own
        self.set_states(saved["states"])
        self._keys = {tensors[name]: key for name, key in saved["keys"].items() if name in tensors}
