"""Recurrent layers. They take a Tensor for each step, and are unrolled as they run."""

from collections.abc import Iterable
from typing import Any

from sonnx_q.eager.tensor import Tensor
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.functional import elementwise, shapes
from sonnx_q.layer.base import Layer, parameter

_GATES = "ifog"


def _refuse_unless_plain(num_layers: int, batch_first: bool, dropout: float, bidirectional: bool) -> None:
    if num_layers != 1 or batch_first or dropout or bidirectional:
        raise UnsupportedError(
            "num_layers, batch_first, dropout and bidirectional must keep their defaults; "
            "stack layers, or reverse the steps, instead"
        )


class RNN(Layer):
    """`h = nonlinearity(x @ Wx + h @ Wh + b)`, for each step.

    Args:
        input_size: The features of a step.
        hidden_size: Those of the state.
        nonlinearity: "tanh" or "relu".
        bias: Whether there is a `b`.

    Raises:
        UnsupportedError: Unless `num_layers`, `batch_first`, `dropout` and `bidirectional` keep their
            defaults.

    Example:
        >>> states, last = layer.RNN(3, 5)([m, m, m, m], Tensor((2, 5)))
        >>> len(states), last.shape
        (4, (2, 5))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
    ) -> None:
        _refuse_unless_plain(num_layers, batch_first, dropout, bidirectional)
        if nonlinearity not in ("tanh", "relu"):
            raise InputError(f"nonlinearity is {nonlinearity!r}; expected 'tanh' or 'relu'")
        self.input_size, self.hidden_size, self.nonlinearity = input_size, hidden_size, nonlinearity
        self.Wx = parameter(None, input_size, hidden_size).gaussian(0, 1)
        self.Wh = parameter(None, hidden_size, hidden_size).gaussian(0, 1)
        self.b = parameter(None, hidden_size) if bias else None

    def forward(self, xs: Iterable[Tensor], h0: Tensor) -> tuple[list[Tensor], Tensor]:
        """The hidden states and the last one, for the steps `xs`, each (batch, features), from `h0` on."""
        states, h = [], h0
        for x in xs:
            total = h @ self.Wh + x @ self.Wx
            h = getattr(elementwise, self.nonlinearity)(total if self.b is None else total + self.b)
            states.append(h)
        return states, h


class LSTM(Layer):
    """Long short-term memory, from steps of `input_size` features to states of `hidden_size`.

    Each gate has weights for the input and for the state and, with `bias`, a bias for each.

    Raises:
        UnsupportedError: Unless `nonlinearity`, `num_layers`, `batch_first`, `dropout` and `bidirectional`
            keep their defaults.

    Example:
        >>> start = Tensor((2, 5)), Tensor((2, 5))
        >>> states, h, c = layer.LSTM(3, 5)([m, m, m, m], start)
        >>> len(states), h.shape
        (4, (2, 5))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        nonlinearity: str = "tanh",
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
    ) -> None:
        _refuse_unless_plain(num_layers, batch_first, dropout, bidirectional)
        if nonlinearity != "tanh":
            raise UnsupportedError(f"nonlinearity is {nonlinearity!r}; an LSTM has only 'tanh'")
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        for source, size in ("x", input_size), ("h", hidden_size):
            for gate in _GATES:
                setattr(self, f"W{source}_{gate}", parameter(None, size, hidden_size).gaussian(0, 0.01))
                if bias:
                    setattr(self, f"B{source}_{gate}", parameter(None, hidden_size))

    def _joined(self, prefix: str) -> Tensor:
        return shapes.cat([getattr(self, f"{prefix}_{gate}") for gate in _GATES], -1)

    def forward(self, xs: Iterable[Tensor], h0_c0: Any) -> tuple[list[Tensor], Tensor, Tensor]:
        """The hidden states, the last one and the last cell state, for the steps `xs` from `h0_c0` on."""
        states, (h, c) = [], h0_c0
        from_x, from_h = self._joined("Wx"), self._joined("Wh")
        bias = self._joined("Bx") + self._joined("Bh") if self.bias else None
        for x in xs:
            total = x @ from_x + h @ from_h
            i, f, o, g = shapes.split(total if bias is None else total + bias, -1, None, len(_GATES))
            c = elementwise.sigmoid(f) * c + elementwise.sigmoid(i) * elementwise.tanh(g)
            h = elementwise.sigmoid(o) * elementwise.tanh(c)
            states.append(h)
        return states, h, c
