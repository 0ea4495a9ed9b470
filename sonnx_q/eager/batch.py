"""Lets go of a pass's inputs and targets, so that a result which is kept does not keep them alive.

An export needs the value of every leaf that is not listed as an input, as it becomes a constant. But once
the program has dropped all the inputs of a pass, it can list none, and nothing needs their values.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from sonnx_q.eager.tape import Held, Origin, Output, Variable
from sonnx_q.errors import InputError

_LEAST_BYTES = 2**14  # a smaller value weighs less than the record of a pass, and may well be a constant


class _Dropped(Variable):
    @property
    def data(self) -> Any:
        raise InputError(
            "the values of a batch were freed when the program dropped every input of its pass; "
            "to export them as constants, keep those Tensors until then"
        )


def _is_small(x: Origin | Held | None) -> bool:
    return x is None or (
        isinstance(x, Variable) and not x.stores_grad and getattr(x.data, "nbytes", 0) < _LEAST_BYTES
    )


class Batch:
    """The tape nodes of one pass hold it, and it holds no Tensor."""

    def __init__(self, inputs: Iterable[Variable], is_confirmed: bool) -> None:
        """What a lone layer is given may be a constant of a larger network, until it has been trained on."""
        self._held: dict[int, Held] = {}
        self._is_confirmed = is_confirmed
        own = weakref.ref(self)  # a cycle would keep the values until the next collection

        def on_release(_: object) -> None:
            if (batch := own()) is not None:
                batch._drop_if_unused()

        self._inputs = [weakref.ref(x, on_release) for x in inputs]

    def _drop_if_unused(self) -> None:
        if self._is_confirmed and all(x() is None for x in self._inputs):
            for held in self._held.values():
                held.stand_in = _Dropped()

    def confirm(self) -> None:
        if not self._is_confirmed:
            self._is_confirmed = True
            self._drop_if_unused()

    def add(self, x: Variable) -> None:
        if x.creator is None and not x.stores_grad and not _is_small(x) and self.link(x) is x:
            self._held[id(x)] = Held(x)
            self._drop_if_unused()

    def link(self, x: Variable) -> Origin | Held:
        """What a tape node of the pass holds in place of `x`."""
        held = self._held.get(id(x))
        return held if held is not None and x.creator is None and held.leaf() is x else x.origin()


class _Scope(NamedTuple):
    batch: Batch | None
    is_loss: bool


scope: ContextVar[_Scope | None] = ContextVar("scope", default=None)


@contextmanager
def _within(entered: _Scope) -> Iterator[None]:
    token = scope.set(entered)
    try:
        yield
    finally:
        scope.reset(token)


def _first_use(x: Variable) -> Output | None:
    """The first of the steps, such as `/ 255`, that made `x` from one leaf and small constants."""
    origin, first = x.origin(), None
    while isinstance(origin, Output):
        links = origin.node.links
        if origin.node.batch or origin.node.captured or not links or not all(map(_is_small, links[1:])):
            return None
        origin, first = origin.node.sources[0], origin  # type: ignore[assignment]
    return None if origin is None or origin.stores_grad else first


def pass_over(arguments: Iterable[Any], is_model: bool) -> AbstractContextManager[None]:
    """A context for the `forward` of the outermost layer."""
    items = (
        x.values() if isinstance(x, dict) else x if isinstance(x, list | tuple) else [x] for x in arguments
    )
    inputs = [x for group in items for x in group if isinstance(x, Variable) and not x.stores_grad]
    firsts = [_first_use(x) for x in inputs if x.creator is not None]
    if None in firsts:  # an export could start anywhere before such an input
        return _within(_Scope(None, is_loss=False))
    readers = [first.node for first in firsts if first is not None]
    leaves = [x for tape_node in readers if isinstance(x := tape_node.sources[0], Variable)]
    batch = Batch([*inputs, *leaves], is_model)
    for x in inputs:
        batch.add(x)
    for tape_node, x in zip(readers, leaves, strict=True):
        if tape_node.links[0] is x:
            batch.add(x)
            tape_node.links[0] = batch.link(x)
    return _within(_Scope(batch, is_loss=False))


def loss_of(prediction: Any) -> AbstractContextManager[None]:
    """A context in which every leaf is a target, and goes with the inputs of the prediction."""
    creator = getattr(prediction, "creator", None)
    return _within(_Scope(creator and creator.batch, is_loss=True))


def batch_of(operands: Iterable[Variable | None]) -> Batch | None:
    """That to which an operator belongs, if it is applied now."""
    given, present = [x for x in operands if x is not None], scope.get()
    if present is None or present.batch is None:
        return next((x.creator.batch for x in given if x.creator and x.creator.batch), None)
    for x in given if present.is_loss else ():
        present.batch.add(x)
    return present.batch
