"""One step of each recurrent cell. A step also gives the function that takes a gradient back through it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.arguments import check_choice
from sonnx_q.ops.registry import find

State: TypeAlias = tuple[Array, ...]
Pullback: TypeAlias = Callable[[Array], Array]
Activation: TypeAlias = Callable[[Array], tuple[Array, Pullback]]
Step: TypeAlias = tuple[State, Callable[[State], tuple[Array, State]]]
"""The new state, and a function from its gradient to those of the projected input and the old state."""

_OPERATORS = (
    "Relu",
    "Tanh",
    "Sigmoid",
    "LeakyRelu",
    "ThresholdedRelu",
    "HardSigmoid",
    "Elu",
    "Softsign",
    "Softplus",
)
_NAMES = {name.lower(): name for name in (*_OPERATORS, "Affine", "ScaledTanh")}


def _with_parameters(name: str, given: dict[str, list[float]]) -> tuple[str, dict[str, Any]]:
    """Takes from `given` the alpha and the beta that this function has a use for."""
    check_choice("an activation", name := _NAMES.get(name.lower(), name), _NAMES.values())
    defaults = (
        find(name).form.defaults
        if name in _OPERATORS
        else {"alpha": 1.0, "beta": 0.0 if name == "Affine" else None}
    )
    values: dict[str, Any] = {
        key: given[key].pop(0) if given[key] else value for key, value in defaults.items()
    }
    if None in values.values():
        raise InvalidModelError(f"{name} needs an activation_alpha and an activation_beta")
    return name, values


def parameters_of(
    names: Sequence[str], alphas: Sequence[float] | None, betas: Sequence[float] | None
) -> list[tuple[str, dict[str, Any]]]:
    """Each activation's proper name and its attributes."""
    given = {"alpha": list(alphas or ()), "beta": list(betas or ())}
    return [_with_parameters(name, given) for name in names]


def _activation(name: str, values: dict[str, Any]) -> Activation:
    def affine(x: Array) -> tuple[Array, Pullback]:
        return values["alpha"] * x + values["beta"], lambda dy: values["alpha"] * dy

    def scaled_tanh(x: Array) -> tuple[Array, Pullback]:
        y = np.tanh(values["beta"] * x)
        return values["alpha"] * y, lambda dy: values["alpha"] * values["beta"] * (1 - y * y) * dy

    def standard(x: Array) -> tuple[Array, Pullback]:
        op: Any = find(name)
        y = op(x, **values)
        return y, lambda dy: op.gradient_rule(dy, y, x, **values)[0]

    return {"Affine": affine, "ScaledTanh": scaled_tanh}.get(name, standard)


def activations_named(
    names: Sequence[str], alphas: Sequence[float] | None, betas: Sequence[float] | None
) -> list[Activation]:
    return [_activation(*named) for named in parameters_of(names, alphas, betas)]


@dataclass
class Cell:
    """The recurrent weights of one direction. Going back, it gathers their gradients."""

    weights: Array
    bias: Array
    peepholes: Array
    activations: Sequence[Activation]
    clip: float | None
    _seen: dict[tuple[int, int], list[tuple[Array, Array]]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        self.dpeepholes = np.zeros_like(self.peepholes)

    def gradients(self) -> tuple[Array, Array]:
        """Of the weights and the bias, with one product for all steps."""
        dweights, dbias = np.zeros_like(self.weights), np.zeros_like(self.bias)
        for (start, end), pairs in self._seen.items():
            states, dsums = map(np.concatenate, zip(*pairs, strict=True))
            dweights[start:end], dbias[start:end] = dsums.T @ states, dsums.sum(0)
        return dweights, dbias

    def _recur(self, h: Array, first_gate: int, end_gate: int) -> tuple[Array, Pullback]:
        start, end = first_gate * h.shape[1], end_gate * h.shape[1]

        def back(dsums: Array) -> Array:
            self._seen[start, end].append((h, dsums))
            return dsums @ self.weights[start:end]

        return h @ self.weights[start:end].T + self.bias[start:end], back

    def _gate(self, index: int, sums: Array) -> tuple[Array, Pullback]:
        if (limit := self.clip) is None:
            return self.activations[index](sums)
        y, back = self.activations[index](np.clip(sums, -limit, limit))
        return y, lambda dy: back(dy) * (np.abs(sums) <= limit)

    def rnn(self, x: Array, state: State) -> Step:
        recurrent, to_h = self._recur(state[0], 0, 1)
        h, to_sums = self._gate(0, x + recurrent)
        return (h,), lambda dstate: (dx := to_sums(dstate[0]), (to_h(dx),))

    def gru(self, x: Array, state: State, linear_before_reset: int) -> Step:
        (h,), size = state, state[0].shape[1]
        recurrent, gates_to_h = self._recur(h, 0, 2)
        gates, to_gate_sums = self._gate(0, x[:, : 2 * size] + recurrent)
        update, reset = gates[:, :size], gates[:, size:]
        linear, from_linear = self._recur(h if linear_before_reset else reset * h, 2, 3)
        candidate, to_candidate_sums = self._gate(
            1, x[:, 2 * size :] + (reset * linear if linear_before_reset else linear)
        )

        def back(dstate: State) -> tuple[Array, State]:
            d_candidate = to_candidate_sums(dstate[0] * (1 - update))
            if linear_before_reset:
                dreset, dh = d_candidate * linear, from_linear(d_candidate * reset)
            else:
                dproduct = from_linear(d_candidate)
                dreset, dh = dproduct * h, dproduct * reset
            dgates = to_gate_sums(np.hstack([dstate[0] * (h - candidate), dreset]))
            return np.hstack([dgates, d_candidate]), (dh + dstate[0] * update + gates_to_h(dgates),)

        return ((1 - update) * candidate + update * h,), back

    def lstm(self, x: Array, state: State, input_forget: int) -> Step:
        (h, c), peep = state, self.peepholes
        recurrent, to_h = self._recur(h, 0, 4)
        sums = (x + recurrent).reshape(len(x), 4, h.shape[1]).swapaxes(0, 1)
        input_gate, from_input_gate = self._gate(0, sums[0] + peep[0] * c)
        forget_gate, from_forget_gate = self._gate(0, sums[2] + peep[2] * c)
        forget_gate = 1 - input_gate if input_forget else forget_gate
        candidate, from_candidate = self._gate(1, sums[3])
        new_c = forget_gate * c + input_gate * candidate
        output_gate, from_output_gate = self._gate(0, sums[1] + peep[1] * new_c)
        activated, from_activated = self.activations[2](new_c)

        def back(dstate: State) -> tuple[Array, State]:
            d_output_gate = from_output_gate(dstate[0] * activated)
            dc = dstate[1] + from_activated(dstate[0] * output_gate) + d_output_gate * peep[1]
            d_input_gate = from_input_gate(dc * (candidate - c if input_forget else candidate))
            d_forget_gate = np.zeros_like(dc) if input_forget else from_forget_gate(dc * c)
            self.dpeepholes += [
                (d_input_gate * c).sum(0),
                (d_output_gate * new_c).sum(0),
                (d_forget_gate * c).sum(0),
            ]
            dx = np.hstack([d_input_gate, d_output_gate, d_forget_gate, from_candidate(dc * input_gate)])
            return dx, (to_h(dx), dc * forget_gate + d_input_gate * peep[0] + d_forget_gate * peep[2])

        return (output_gate * activated, new_c), back
