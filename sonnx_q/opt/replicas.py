"""Keeps the ranks' copies of a model the same.

Nothing is sent during a forward pass, where ranks may take different paths. Before an update, each says which
parameters it reached and which tensors have changed since the last, and all draw the same conclusions.
"""

import gc
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from sonnx_q.eager.device import CPU
from sonnx_q.eager.tensor import Tensor, digest
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array, is_float
from sonnx_q.layer.base import LAYERS, Layer
from sonnx_q.layer.quantizer import Quantizer
from sonnx_q.opt.addresses import Address, Place, places, roots, tensors_of
from sonnx_q.opt.base import Optimizer
from sonnx_q.opt.ranks import world
from sonnx_q.opt.reductions import joined, parted


class _Facts(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    kind: Literal["weight", "statistic", "range"]


@dataclass(eq=False)
class _Replica:
    address: Address
    facts: _Facts
    tensor: Tensor
    is_stand_in: bool
    """Only other ranks have made its layer so far. It is trained here too, for when this rank does."""
    owner: Layer | None = None
    agreed: Array | None = None
    """Its array after the last update. Whatever changes a Tensor gives it another."""


class _Report(NamedTuple):
    has_unknown: bool
    reached: list[int]
    changed: dict[int, int]
    """The digest of each replica that has, by its number."""
    step: int
    random_state: Any


class Agreement(NamedTuple):
    parameters: list[Tensor]
    """Those that any rank reached, in the same order on each."""
    is_stale: list[bool]
    """For each rank: whether it made its pass with weights that have now been replaced."""


def _facts_of(x: Tensor, owner: Layer | None) -> _Facts:
    is_weight = owner is None or owner._is_parameter(x) or not is_float(x.data.dtype)
    if isinstance(owner, Quantizer):
        return _Facts(x.shape, x.data.dtype.name, "range")
    return _Facts(x.shape, x.data.dtype.name, "weight" if is_weight else "statistic")


def _mismatch(own: Tensor | None, facts: _Facts, root: Layer | None) -> str | None:
    """A layer that exists may still make what it lacks."""
    if own is None:
        return "nothing" if root is None else None
    is_alike = (own.shape, own.data.dtype.name) == (facts.shape, facts.dtype)
    return None if is_alike else f"{own.data.dtype}{list(own.shape)}"


class Replicas:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._all: list[_Replica] = []
        self._numbers: dict[Tensor, int] = {}
        self._roots: list[Layer] = []
        self._is_stale = False
        self.apart: set[Tensor] = set()
        """Weights that partial updates have let drift."""

    def follow(self, root: Layer | None) -> None:
        if root is not None and not any(root is x for x in self._roots):
            self._roots.append(LAYERS.setdefault(id(root), root))  # old pickle protocols skip __new__

    def in_order(self, parameters: Collection[Tensor]) -> list[Tensor]:
        return sorted(parameters, key=lambda x: self._all[self._numbers[x]].address)

    def trained(self) -> list[Tensor]:
        return self.in_order([x.tensor for x in self._all if x.tensor.stores_grad])

    def agree(self, reached: Collection[Tensor], may_drift: bool) -> Agreement:
        """Weights that differ are taken from the first rank that changed them. Statistics are merged."""
        ranks, self._is_stale = world(), False
        reports = ranks.gather(self._report(reached, may_drift))
        while any(x.has_unknown for x in reports):
            self._introduce(reached)
            reports = ranks.gather(self._report(reached, may_drift))
        ranks.random_states = [x.random_state for x in reports]
        wanted = {number for x in reports for number in x.reached}
        sources = {
            number: next(rank for rank, x in enumerate(reports) if number in x.changed)
            for number in sorted({number for x in reports for number in x.changed})
            if len({x.changed.get(number) for x in reports}) > 1
        }
        weights = {
            n: rank for n, rank in sources.items() if self._all[n].facts.kind == "weight" or n in wanted
        }
        for number, source in weights.items():
            self._is_stale |= self._take(self._all[number], source)
        is_stale, steps = ranks.gather(self._is_stale), [x.step for x in reports]
        others = {number: rank for number, rank in sources.items() if number not in weights}
        if any(is_stale) and not all(is_stale):
            for number in others:
                self._take(self._all[number], is_stale.index(False))
        else:
            self._merge(sorted((self._all[number] for number in others), key=lambda x: x.address))
        if len(set(steps)) > 1 or (self.apart and not may_drift):
            self._share_optimizer(steps.index(max(steps)))
        if not may_drift:
            self.apart.clear()
        if self._is_stale and reached:
            warnings.warn(
                f"rank {ranks.rank} made its pass with other weights than the job's, and now has those; "
                "seed all ranks alike, or compile the model, so that no batch is lost",
                stacklevel=2,
            )
        return Agreement(self.in_order([self._all[number].tensor for number in wanted]), is_stale)

    def settle(self) -> None:
        for x in self._all:
            x.agreed = None if x.tensor in self.apart else x.tensor.data

    def _unknown(self, reached: Collection[Tensor]) -> list[Tensor]:
        own = (x for root in self._roots for _, x, _ in tensors_of(root))
        return [x for x in (*reached, *own) if x not in self._numbers]

    def _report(self, reached: Collection[Tensor], may_drift: bool) -> _Report:
        if self._unknown(reached):
            return _Report(True, [], {}, 0, None)
        changed = {
            number: digest(x.tensor)
            for number, x in enumerate(self._all)
            if x.tensor.data is not x.agreed and not (may_drift and x.tensor in self.apart)
        }
        step, random_state = int(self._optimizer.step_counter), CPU.random.bit_generator.state
        return _Report(False, [self._numbers[x] for x in reached], changed, step, random_state)

    def _introduce(self, reached: Collection[Tensor]) -> None:
        """Give each tensor that is new to some rank the same number on all."""
        gc.collect()  # layers are counted, so a dead one must be gone everywhere
        found, labels = places(), {("", 0): None, **roots()}
        for x in self._unknown(reached):
            self.follow(found[x].root)
        new = {found[x].address: _facts_of(x, found[x].owner) for x in self._unknown(reached)}
        known = {found[x].address: number for x, number in self._numbers.items() if x in found}
        offers = world().gather((new, known))
        numbers = {address: number for _, theirs in offers for address, number in theirs.items()}
        offered = {address: facts for theirs, _ in reversed(offers) for address, facts in theirs.items()}
        by_address = {place.address: x for x, place in found.items()}
        faults = [
            f"rank {world().rank} has {held} where another has {facts.dtype}{list(facts.shape)}: {address}"
            for address, facts in offered.items()
            if (held := _mismatch(by_address.get(address), facts, labels.get(address.root)))
        ]
        if faults := [fault for theirs in world().gather(faults[:1]) for fault in theirs]:
            raise InputError(f"{faults[0]}. All have to make the same layers and parameters, in one order")
        for address, facts in sorted(offered.items()):
            own = by_address.get(address)
            self.follow(labels[address.root])
            if address not in numbers:
                numbers[address] = len(self._all)
                stand_in = Tensor(dtype=facts.dtype, name=address.name)
                stand_in.data = np.broadcast_to(stand_in.data, facts.shape)
                vars(stand_in)["stores_grad"] = facts.kind == "weight"  # but it is no loose parameter
                self._all.append(_Replica(address, facts, stand_in, True, agreed=stand_in.data))
                self._numbers[stand_in] = numbers[address]
                if own is not None:
                    self._bind(numbers[address], own, found[own], is_new=True)
            elif own is not None and own not in self._numbers:
                self._bind(numbers[address], own, found[own], is_new=False)

    def _bind(self, number: int, own: Tensor, place: Place, is_new: bool) -> None:
        replica = self._all[number]
        before, facts = replica.tensor, replica.facts
        takes_over = replica.is_stand_in and not is_new
        replica.tensor, replica.owner, replica.is_stand_in = own, place.owner, False
        self._numbers[own] = self._numbers.pop(before)
        if before in self._optimizer._keys:
            self._optimizer._keys[own] = self._optimizer._keys.pop(before)
        if takes_over:
            self._is_stale |= facts.kind == "weight" and digest(own) != digest(before)
            self._assign(replica, before.data)

    def _assign(self, replica: _Replica, values: Array) -> None:
        if isinstance(replica.owner, Quantizer):
            replica.owner.set_range(values)
        else:
            replica.tensor.copy_from(values)
        replica.agreed = replica.tensor.data

    def _take(self, replica: _Replica, source: int) -> bool:
        """Whether this rank had other values."""
        before = digest(replica.tensor)
        self._assign(replica, world().broadcast(replica.tensor.data, source))
        return not replica.is_stand_in and digest(replica.tensor) != before

    def _merge(self, replicas: Sequence[_Replica]) -> None:
        """Ranges are joined, and running statistics averaged over the ranks that have their layer."""
        if ranges := [x for x in replicas if x.facts.kind == "range"]:
            world().reduce(extents := np.abs([x.tensor.data for x in ranges]), "MAX")
            for replica, (below, above) in zip(ranges, extents, strict=True):
                self._assign(replica, np.array([-below, above]))
        if statistics := [x for x in replicas if x.facts.kind != "range"]:
            counts = np.array([not x.is_stand_in for x in statistics], np.float64)
            arrays = [*(x.tensor.data * count for x, count in zip(statistics, counts, strict=True)), counts]
            world().reduce(totals := joined(arrays))
            *sums, counts = parted(totals, arrays)
            for replica, total, count in zip(statistics, sums, counts, strict=True):
                self._assign(replica, total / count)

    def _share_optimizer(self, source: int) -> None:
        ranks, tensors = world(), {str(number): x.tensor for number, x in enumerate(self._all)}
        snapshot = ranks.broadcast(self._optimizer._snapshot(tensors) if ranks.rank == source else {}, source)
        self._optimizer._resume(snapshot, tensors)
