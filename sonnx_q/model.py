"""SINGA's `model` module."""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sonnx_q.eager.device import CPU
from sonnx_q.eager.tape import Mode, tracing
from sonnx_q.eager.tensor import Tensor, digest
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.layer import Layer, checkpoint
from sonnx_q.opt import DistOpt, Optimizer
from sonnx_q.opt.ranks import World, world

__all__ = ["Model"]


class Model(Layer):
    """Write `forward` and `train_one_batch`. A call runs the second while `training`, else the first.

    Example:
        >>> class Line(model.Model):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.dense = layer.Linear(1)
        ...     def forward(self, x):
        ...         return self.dense(x)
        ...     def train_one_batch(self, x, target):
        ...         loss = autograd.mse_loss(self.forward(x), target)
        ...         self.optimizer(loss)
        ...         return loss
        >>> net = Line()
        >>> net.set_optimizer(opt.SGD(0.01))
        >>> net.compile([m])
        >>> losses = [float(net(m, w)) for step in range(10)]
        >>> losses[-1] < losses[0]
        True
        >>> net.save_states("line.zip", {"epoch": 1})
        >>> int(net.load_states("line.zip")["epoch"])
        1
    """

    training = _is_model = True
    graph_mode = sequential = False
    optimizer: Any = None

    def compile(
        self,
        inputs: Sequence[Tensor],
        is_train: bool = True,
        use_graph: bool = False,
        sequential: bool = False,
    ) -> None:
        """Create the parameters, by a pass over the placeholders `inputs`, and call `train(is_train)`.

        `use_graph` and `sequential` have no effect: operators always run at once.
        """
        if not isinstance(inputs, list | tuple) or not inputs or not isinstance(inputs[0], Tensor):
            raise InputError("compile expects a list of Tensors")
        with tracing():
            self.forward(*inputs)
        for optimizer in self._distributed():
            optimizer._share(self)
        self.train(is_train)
        self.graph(use_graph, sequential)

    def __setattr__(self, key: str, value: Any) -> None:
        super().__setattr__(key, value)
        if isinstance(value, DistOpt):  # here, as SINGA programs write their own set_optimizer
            value._share(self)

    def set_optimizer(self, optimizer: Any) -> None:
        """Keep `optimizer` under that name, for `train_one_batch` and for checkpoints."""
        self.optimizer = optimizer

    def train_one_batch(self, *inputs: Any, **options: Any) -> Any:
        """Write this to take one step on the `inputs` and `options` of a call."""
        raise UnsupportedError(
            f"{type(self).__name__} is in training mode but has no train_one_batch; call eval() or forward()"
        )

    def train(self, mode: bool = True) -> None:
        """Turn training on, or off if `mode` is false. It sets `autograd.training` too."""
        self.training = Mode.training = bool(mode)

    def eval(self) -> None:
        """`train(False)`."""
        self.train(False)

    def graph(self, mode: bool = True, sequential: bool = False) -> None:
        """Only keeps `mode` and `sequential`, as `graph_mode` and `sequential`."""
        self.graph_mode, self.sequential = mode, sequential

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """`train_one_batch` while training, else `forward`, with `inputs` and `options`."""
        return (self.train_one_batch if self.training else self.forward)(*inputs, **options)

    def _optimizers(self) -> dict[str, Any]:
        """By attribute: SINGA programs hold theirs under any name."""
        return {name: x for name, x in vars(self).items() if isinstance(x, Optimizer | DistOpt)}

    def _distributed(self) -> list[DistOpt]:
        return [x for x in self._optimizers().values() if isinstance(x, DistOpt)]

    def _ranks(self) -> World:
        return world() if self._distributed() else World()

    def save_states(
        self,
        fpath: str | os.PathLike[str],
        aux_states: Mapping[str, Any] | None = None,
        *,
        frozen: bool = True,
    ) -> None:
        """Write a checkpoint of the states, with the optimizer's state and the device's random state.

        Args:
            fpath: A file that does not exist yet.
            aux_states: Other Tensors or numbers to keep, by name.
            frozen: If false, frozen weights are left out, and the model that loads the file must have them.

        Raises:
            InputError: If the file exists, or cannot be written.
        """
        states = self.get_states()
        fixed = set() if frozen else {name for layer in self._descendants() for name in layer._frozen()}
        left_out = {name: (x.shape, digest(x)) for name, x in states.items() if name in fixed}
        optimizers = {}
        for name, optimizer in self._optimizers().items():
            try:
                checkpoint.flattened(snapshot := optimizer._snapshot(states))
                optimizers[name] = snapshot
            except InputError as error:
                warnings.warn(f"{fpath} will lack the state of the {name}: {error}", stacklevel=2)
        ranks = self._ranks()
        random = [
            *ranks.random_states[: ranks.rank],
            CPU.random.bit_generator.state,
            *ranks.random_states[ranks.rank + 1 :],
        ]
        moment = [x._moment() for x in self._distributed()] if ranks.size > 1 else None
        training = {"optimizers": optimizers, "random": random, "left_out": left_out, "moment": moment}
        kept = {name: x for name, x in states.items() if name not in left_out}
        write = partial(checkpoint.write_as_rank, ranks.rank) if moment else checkpoint.write
        write(Path(fpath), checkpoint.Checkpoint(kept, aux_states or {}, training))

    def load_states(self, fpath: str | os.PathLike[str], *, resume: bool = True) -> dict[str, Tensor]:
        """Read a checkpoint into a compiled model. States that only one of them has are named in a warning.

        Args:
            fpath: What `save_states` wrote, here or in SINGA.
            resume: Let the optimizer that the model has by now, and the random numbers, go on where they
                were.

        Returns:
            The `aux_states`.

        Raises:
            InputError: If the file is no checkpoint, or its states do not fit.
        """
        saved = checkpoint.read_as_rank(self._ranks().rank, Path(fpath))
        left_out = saved.training.get("left_out", {})
        # Made-up names are matched by their order, in which those that were left out count too.
        listed = {
            **{name: np.broadcast_to(0, shape) for name, (shape, _) in left_out.items()},
            **saved.states,
        }
        names = {name: name for name in listed} | self._renaming(listed)
        self.set_states({names[name]: x for name, x in saved.states.items()})
        own, given = self.get_states(), set(names.values())
        implied = {name for layer in self._descendants() for name in layer._complete(given)}
        tensors = {name: own[new] for name, new in names.items() if new in own}
        changed = {
            names[name]
            for name, x in tensors.items()
            if name in left_out and (x.shape, digest(x)) != left_out[name]
        }
        for faulty, fault in (
            (own.keys() - given - implied, "lacks"),
            (given - own.keys(), "has states that the model lacks:"),
            (changed, "left out frozen weights that had other values than the model's:"),
        ):
            if faulty:
                warnings.warn(f"{fpath} {fault} {', '.join(sorted(faulty))}", stacklevel=2)
        if resume and saved.training:
            self._resume(saved.training, tensors)
        return dict(saved.aux_states)

    def _resume(self, training: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        ranks, random = self._ranks(), training["random"]
        CPU.random.bit_generator.state = random[ranks.rank % len(random)]
        ranks.random_states = [random[rank % len(random)] for rank in range(ranks.size)]
        for name, optimizer in self._optimizers().items():
            if name in training["optimizers"]:
                optimizer._resume(training["optimizers"][name], tensors)
