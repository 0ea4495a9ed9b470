"""The optimizers: each is a rule for one update."""

from typing import Any

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array
from sonnx_q.opt.base import Optimizer
from sonnx_q.opt.schedules import Constant, Setting, as_schedule


class SGD(Optimizer):
    """Stochastic gradient descent, whose step is `lr * g`. The other arguments are those of `Optimizer`.

    Args:
        momentum: With one, the step is `lr * v`, where `v = momentum * v + (1 - dampening) * g`.
        dampening: How much of each gradient is left out of `v`.
        nesterov: The step is `lr * (g + momentum * v)`. It needs a momentum, and no dampening.

    Example:
        >>> autograd.training = True
        >>> opt.SGD(0.1)(autograd.reduce_sum(w * w))
        >>> w
        [0.8 1.6]
    """

    def __init__(
        self,
        lr: Setting = 0.1,
        momentum: Setting = 0,
        dampening: Setting = 0,
        weight_decay: Setting = 0,
        nesterov: bool = False,
        dtype: Any = None,
        *,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> None:
        self.momentum, self.dampening = as_schedule("momentum", momentum), as_schedule("dampening", dampening)
        has_momentum = type(self.momentum) is not Constant or self.momentum.init_value
        if nesterov and (not has_momentum or self.dampening.init_value):
            raise InputError("Nesterov's method needs a momentum, and no dampening")
        self.nesterov, self._slots = nesterov, ("moments",) if has_momentum else ()
        super().__init__(lr, dtype, weight_decay, clip_norm=clip_norm, accumulate=accumulate)

    def _settings(self) -> tuple[float, ...]:
        return tuple(map(self._now, (self.lr, self.momentum, self.dampening) if self._slots else (self.lr,)))

    def _rule(self, *operands: Any) -> tuple[Array, ...]:
        if not self._slots:
            g, lr = operands
            return (lr * g,)
        g, moment, lr, momentum, dampening = operands
        moment = moment * momentum + ((1 - dampening) * g if dampening else g)
        return moment, lr * (g + momentum * moment if self.nesterov else moment)


class RMSProp(Optimizer):
    """An `Optimizer` whose step is `lr * g / sqrt(a + epsilon)`, where `a = rho * a + (1 - rho) * g²`.

    Example:
        >>> autograd.training = True
        >>> opt.RMSProp(0.1, rho=0.75)(autograd.reduce_sum(w * w))
        >>> w
        [0.8 1.8]
    """

    _slots = ("running_average",)

    def __init__(
        self,
        lr: Setting = 0.1,
        rho: Setting = 0.9,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0,
        *,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> None:
        super().__init__(lr, weight_decay=weight_decay, clip_norm=clip_norm, accumulate=accumulate)
        self.rho, self.epsilon = as_schedule("rho", rho), as_schedule("epsilon", epsilon)

    def _settings(self) -> tuple[float, ...]:
        return tuple(map(self._now, (self.lr, self.rho, self.epsilon)))

    def _rule(self, *operands: Any) -> tuple[Array, ...]:
        g, average, lr, rho, epsilon = operands
        average = rho * average + (1 - rho) * g * g
        return average, lr * g / np.sqrt(average + epsilon)


class AdaGrad(Optimizer):
    """An `Optimizer` whose step is `lr * g / sqrt(h + epsilon)`, where `h` is the sum of all `g²` so far.

    Example:
        >>> autograd.training = True
        >>> opt.AdaGrad(0.1)(autograd.reduce_sum(w * w))
        >>> w
        [0.9 1.9]
    """

    _slots = ("history",)

    def __init__(
        self,
        lr: Setting = 0.1,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0,
        *,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> None:
        super().__init__(lr, weight_decay=weight_decay, clip_norm=clip_norm, accumulate=accumulate)
        self.epsilon = as_schedule("epsilon", epsilon)

    def _settings(self) -> tuple[float, ...]:
        return self._now(self.lr), self._now(self.epsilon)

    def _rule(self, *operands: Any) -> tuple[Array, ...]:
        g, history, lr, epsilon = operands
        history = history + g * g
        return history, lr * g / np.sqrt(history + epsilon)


class Adam(Optimizer):
    """An `Optimizer` whose step is `lr * m / (sqrt(v) + epsilon)`, with both averages corrected for bias.

    Args:
        beta_1: How much of `m`, the running average of `g`, is kept in each step.
        beta_2: The same for `v`, that of `g²`.
        epsilon: Keeps the step finite.

    Example:
        >>> autograd.training = True
        >>> opt.Adam(0.1)(autograd.reduce_sum(w * w))
        >>> w
        [0.9 1.9]
    """

    _slots = ("m", "v")

    def __init__(
        self,
        lr: Setting = 0.1,
        beta_1: Setting = 0.9,
        beta_2: Setting = 0.999,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0,
        *,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> None:
        super().__init__(lr, weight_decay=weight_decay, clip_norm=clip_norm, accumulate=accumulate)
        self.beta_1, self.beta_2 = as_schedule("beta_1", beta_1), as_schedule("beta_2", beta_2)
        self.epsilon = as_schedule("epsilon", epsilon)
        if max(self.beta_1.init_value, self.beta_2.init_value) >= 1:
            raise InputError("beta_1 and beta_2 must be below 1")

    def _settings(self) -> tuple[float, ...]:
        """With both corrections of the averages' bias folded into the rate and epsilon."""
        lr, beta_1, beta_2, epsilon = map(self._now, (self.lr, self.beta_1, self.beta_2, self.epsilon))
        count = float(self.step_counter) + 1
        correction = (1 - beta_2**count) ** 0.5
        return lr * correction / (1 - beta_1**count), beta_1, beta_2, epsilon * correction

    def _rule(self, *operands: Any) -> tuple[Array, ...]:
        g, m, v, lr, beta_1, beta_2, epsilon = operands
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g * g
        return m, v, lr * m / (np.sqrt(v) + epsilon)


class AdamW(Adam):
    """`Adam` whose weights shrink by `lr * weight_decay` in each step, apart from the gradient's averages.

    Example:
        >>> autograd.training = True
        >>> opt.AdamW(0.1, weight_decay=0.5)(autograd.reduce_sum(w * w))
        >>> w
        [0.85 1.8 ]
    """

    _decouples_decay = True

    def __init__(
        self,
        lr: Setting = 1e-3,
        beta_1: Setting = 0.9,
        beta_2: Setting = 0.999,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0.01,
        *,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> None:
        super().__init__(
            lr, beta_1, beta_2, epsilon, weight_decay, clip_norm=clip_norm, accumulate=accumulate
        )
