"""RNN, GRU and LSTM: a cell run over time, in one direction or both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.arguments import check_choice, check_lengths, check_one_type, check_shape
from sonnx_q.ops.cells import Cell, State, Step, activations_named
from sonnx_q.ops.matmul import as_rows, matmul
from sonnx_q.ops.registry import Gradients, operator

_RUNS_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True)
class _Kind:
    step: Callable[[Cell, Array, State], Step]
    gates: int
    states: int
    activations: tuple[str, ...]


class _Network:
    """A node's operands, checked, with their defaults, and with time as the first axis."""

    def __init__(
        self,
        kind: _Kind,
        operands: Sequence[Any],
        activation_alpha: Sequence[float] | None,
        activation_beta: Sequence[float] | None,
        activations: Sequence[str] | None,
        clip: float | None,
        direction: str,
        hidden_size: int | None,
        layout: int,
    ) -> None:
        x, w, r = operands[:3]
        bias, lengths, h, c, peepholes = (*operands, *[None] * 5)[3:8]
        check_choice("direction", direction, _RUNS_BACKWARDS)
        check_choice("layout", layout, (0, 1))
        check_one_type(x, w, r, bias, h, c, peepholes)
        if x.ndim != 3 or r.ndim != 3:
            raise InputError(f"X and R have shapes {x.shape} and {r.shape}; expected 3 axes each")
        self.kind, self.layout, self.backwards = kind, layout, _RUNS_BACKWARDS[direction]
        self.x, self.w = self._laid_out(x), w
        (steps, batch, width), count, size = self.x.shape, len(self.backwards), hidden_size or r.shape[2]

        def given(name: str, operand: Array | None, *shape: int) -> Array:
            check_shape(name, operand, shape)
            return np.zeros(shape, x.dtype) if operand is None else operand

        check_shape("W", w, (count, kind.gates * size, width))
        check_shape("R", r, (count, kind.gates * size, size))
        self.biases = given("B", bias, count, 2 * kind.gates * size).reshape(count, 2, -1)
        peepholes = given("P", peepholes, count, 3 * size).reshape(count, 3, size)
        sizes = (batch, count, size) if layout else (count, batch, size)
        self.initial = [self._laid_out(given("the initial state", s, *sizes)) for s in (h, c)[: kind.states]]
        if lengths is not None:
            check_lengths(lengths, batch, steps)
        self.lengths = (np.full(batch, steps) if lengths is None else lengths)[:, None]

        each, names = len(kind.activations), activations or kind.activations * count
        if len(names) not in (each * count, each * 2):  # RNN's own default names two, whatever the direction
            raise InvalidModelError(f"there are {len(names)} activations; expected {each * count}")
        if clip is not None and clip <= 0:
            raise InvalidModelError(f"clip is {clip}; expected a positive number")
        functions = activations_named(names, activation_alpha, activation_beta)
        self.cells = [
            Cell(r[d], self.biases[d, 1], peepholes[d], functions[d * each :], clip) for d in range(count)
        ]

    def _laid_out(self, x: Array) -> Array:
        return x.swapaxes(0, 1) if self.layout else x

    def _where_running(self, t: int, running: State, ended: Sequence[Any]) -> State:
        if (t < self.lengths).all():
            return running
        return tuple(np.where(t < self.lengths, a, b) for a, b in zip(running, ended, strict=False))

    def run(self, trail: list[list[Any]] | None = None) -> tuple[Array, ...]:
        """Y and the final states. `trail` gains each direction's steps, for going back."""
        y = np.zeros((len(self.x), *self.initial[0].shape), self.x.dtype)
        finals = []
        for d, cell in enumerate(self.cells):
            projected, state = (
                matmul(self.x, self.w[d].T) + self.biases[d, 0],
                tuple(s[d] for s in self.initial),
            )
            for t in range(len(self.x))[:: -1 if self.backwards[d] else 1]:
                new, back = self.kind.step(cell, projected[t], state)
                y[t, d], state = self._where_running(t, new, [0])[0], self._where_running(t, new, state)
                if trail is not None:
                    trail[d].append((t, back))
            finals.append(np.where(self.lengths > 0, state, 0))  # an empty sequence has no state
        states = map(self._laid_out, np.stack(finals, 1))
        return y.transpose(2, 0, 1, 3) if self.layout else y, *states

    def gradients(self, dys: Sequence[Array | None]) -> Gradients:
        trail: list[list[Any]] = [[] for _ in self.cells]
        dy, *dfinals = (
            np.zeros_like(y) if d is None else d for y, d in zip(self.run(trail), dys, strict=True)
        )
        dy = dy.transpose(1, 2, 0, 3) if self.layout else dy
        dx, by_direction = np.zeros_like(self.x), []
        for d, cell in enumerate(self.cells):
            dprojected = np.zeros((*self.x.shape[:2], self.w.shape[1]), dx.dtype)
            dstate = tuple(self._laid_out(dfinal)[d] * (self.lengths > 0) for dfinal in dfinals)
            for t, back in reversed(trail[d]):
                dprojected[t], dold = back(
                    self._where_running(t, (dstate[0] + dy[t, d], *dstate[1:]), [0, 0])
                )
                dstate = self._where_running(t, dold, dstate)
            dx += matmul(dprojected, self.w[d])
            dr, dbias = cell.gradients()
            dw, dbiases = as_rows(dprojected).T @ as_rows(self.x), np.hstack([dprojected.sum((0, 1)), dbias])
            by_direction.append((dw, dr, dbiases, cell.dpeepholes.reshape(-1), *dstate))
        dw, dr, dbiases, dpeepholes, *dinitial = map(np.stack, zip(*by_direction, strict=True))
        return [self._laid_out(dx), dw, dr, dbiases, None, *map(self._laid_out, dinitial), dpeepholes]


def _simple() -> _Kind:
    return _Kind(Cell.rnn, 1, 1, ("Tanh",))


def _gated(linear_before_reset: int) -> _Kind:
    return _Kind(partial(Cell.gru, linear_before_reset=linear_before_reset), 3, 1, ("Sigmoid", "Tanh"))


def _long_short_term(input_forget: int) -> _Kind:
    return _Kind(partial(Cell.lstm, input_forget=input_forget), 4, 2, ("Sigmoid", "Tanh", "Tanh"))


@operator("RNN", widen=True)
def rnn(
    *operands: Any,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Array, Array]:
    functions = activation_alpha, activation_beta, activations
    y, h = _Network(_simple(), operands, *functions, clip, direction, hidden_size, layout).run()
    return y, h


@rnn.gradient
def _(dys: Sequence[Array | None], y: Any, *operands: Any, **attributes: Any) -> Gradients:
    return _Network(_simple(), operands, **attributes).gradients(dys)[: len(operands)]


@operator("GRU", widen=True)
def gru(
    *operands: Any,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Array, Array]:
    functions = activation_alpha, activation_beta, activations
    y, h = _Network(
        _gated(linear_before_reset), operands, *functions, clip, direction, hidden_size, layout
    ).run()
    return y, h


@gru.gradient
def _(
    dys: Sequence[Array | None], y: Any, *operands: Any, linear_before_reset: int, **attributes: Any
) -> Gradients:
    return _Network(_gated(linear_before_reset), operands, **attributes).gradients(dys)[: len(operands)]


@operator("LSTM", widen=True)
def lstm(
    *operands: Any,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    input_forget: int = 0,
) -> tuple[Array, Array, Array]:
    functions = activation_alpha, activation_beta, activations
    y, h, c = _Network(
        _long_short_term(input_forget), operands, *functions, clip, direction, hidden_size, layout
    ).run()
    return y, h, c


@lstm.gradient
def _(dys: Sequence[Array | None], y: Any, *operands: Any, input_forget: int, **attributes: Any) -> Gradients:
    return _Network(_long_short_term(input_forget), operands, **attributes).gradients(dys)[: len(operands)]
