"""SINGA's `model` module."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sonnx_q.eager.tape import Mode, tracing
from sonnx_q.eager.tensor import Tensor
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.layer import Layer, checkpoint

__all__ = ["Model"]


class Model(Layer):
    """Write `forward` and `train_one_batch`. A call runs the second while `training`, else the first."""

    training = True
    graph_mode = sequential = False
    optimizer: Any = None

    def compile(
        self,
        inputs: Sequence[Tensor],
        is_train: bool = True,
        use_graph: bool = False,
        sequential: bool = False,
    ) -> None:
        """Create the parameters, by a pass over placeholders. Operators always run at once, graph or not."""
        if not isinstance(inputs, list | tuple) or not inputs or not isinstance(inputs[0], Tensor):
            raise InputError("compile expects a list of Tensors")
        with tracing():
            self.forward(*inputs)
        self.train(is_train)
        self.graph(use_graph, sequential)

    def set_optimizer(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def train_one_batch(self, *inputs: Any, **options: Any) -> Any:
        raise UnsupportedError(
            f"{type(self).__name__} is in training mode but has no train_one_batch; call eval() or forward()"
        )

    def train(self, mode: bool = True) -> None:
        """Sets `autograd.training` too."""
        self.training = Mode.training = bool(mode)

    def eval(self) -> None:
        self.train(False)

    def graph(self, mode: bool = True, sequential: bool = False) -> None:
        self.graph_mode, self.sequential = mode, sequential

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return (self.train_one_batch if self.training else self.forward)(*inputs, **options)

    def save_states(self, fpath: str | os.PathLike[str], aux_states: Mapping[str, Any] | None = None) -> None:
        """Write the states, and any other Tensors or numbers, to a file that does not exist yet."""
        checkpoint.write(Path(fpath), self.get_states(), aux_states or {})

    def load_states(self, fpath: str | os.PathLike[str]) -> dict[str, Tensor]:
        """Read states into a compiled model, and return the aux states."""
        states, aux_states = checkpoint.read(Path(fpath))
        self.set_states(states := self._under_own_names(states))
        own = self.get_states().keys()
        implied = {name for layer in self._descendants() for name in layer._complete(states)}
        for names, fault in (
            (own - states.keys() - implied, "lacks"),
            (states.keys() - own, "has states that the model lacks:"),
        ):
            if names:
                warnings.warn(f"{fpath} {fault} {', '.join(sorted(names))}", stacklevel=2)
        return aux_states
