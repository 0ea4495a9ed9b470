"""SINGA's `DistOpt`, on MPI."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from sonnx_q.eager.tensor import Tensor, array_from, constant
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.layer.base import Layer
from sonnx_q.opt.base import Gradients, Optimizer, wide_type
from sonnx_q.opt.ranks import Task, world
from sonnx_q.opt.reductions import buckets, dense_sum, half_sum, joined, parted, sparse_sum
from sonnx_q.opt.replicas import Replicas
from sonnx_q.opt.rules import SGD
from sonnx_q.opt.schedules import whole_number

Values: TypeAlias = Tensor | Array
BucketSum: TypeAlias = Callable[[Array, Sequence[Tensor]], Array]
"""From this rank's gradients, in a vector of their own, and their parameters to the sum over the ranks."""

_THRESHOLD = 2097152


def _overwrite(x: Values, values: Array) -> None:
    if isinstance(x, Tensor):
        x.copy_from(values)
    else:
        x[...] = values.reshape(x.shape)


class DistOpt:
    """Updates with the mean gradient of the ranks that `mpiexec` started, or of one.

    Every rank must make the same calls. See docs/distributed.md.

    Args:
        opt: The optimizer that applies the mean. By default `SGD`.
        nccl_id: Must be None: there is no NCCL.
        local_rank: Only checked against MPI's.
        world_size: Likewise.
        buffSize: The most values in one message of a plain sum.

    Attributes:
        world_size: The number of ranks.
        global_rank: This one's number among them.
        local_rank: Its number on this machine.

    Example:
        >>> autograd.training = True
        >>> optimizer = opt.DistOpt(opt.SGD(0.1))
        >>> optimizer(autograd.reduce_sum(w * w))
        >>> optimizer.world_size, w
        (1, [0.8 1.6])
    """

    def __init__(
        self,
        opt: Optimizer | None = None,
        nccl_id: Any = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        buffSize: int = 4194304,
    ) -> None:
        if not isinstance(opt, Optimizer | None):
            raise InputError(f"DistOpt wraps an Optimizer, not a {type(opt).__name__}")
        if nccl_id is not None:
            raise UnsupportedError("there is no NCCL; leave nccl_id out, and start the ranks with mpiexec")
        self._buffer_size = whole_number("buffSize", buffSize, least=1)
        ranks = world()
        if local_rank not in (None, ranks.local_rank) or world_size not in (None, ranks.size):
            raise InputError(
                f"this is local rank {ranks.local_rank} of {ranks.size}, not {local_rank} of {world_size}; "
                "start the ranks with mpiexec"
            )
        self.opt = SGD() if opt is None else opt
        self.world_size, self.global_rank, self.local_rank = ranks.size, ranks.rank, ranks.local_rank
        self.partial = 0
        """How many buckets the partial updates have averaged in their present round."""
        self._residuals: dict[Tensor, Array] = {}
        self._replicas = Replicas(self.opt)

    def __call__(self, loss: Tensor) -> None:
        """`backward_and_update(loss)`."""
        self.backward_and_update(loss)

    def backward_and_update(self, loss: Tensor, threshold: int = _THRESHOLD) -> None:
        """Take a step on `loss`. The gradients travel in buckets of about `threshold` values."""
        self._step(loss, partial(self._mean, threshold, lambda x, _: dense_sum(x, self._buffer_size)))

    def backward_and_update_half(
        self, loss: Tensor, threshold: int = _THRESHOLD, clipping: bool = False, clip_Value: float = 100
    ) -> None:
        """`backward_and_update(loss, threshold)`, in which the gradients travel as float16.

        With `clipping`, each value is first held to ±`clip_Value`.

        Raises:
            InputError: If a sum is NaN, or too large for float16.
        """

        def total(values: Array, _: Sequence[Tensor]) -> Array:
            return half_sum(values.clip(-clip_Value, clip_Value) if clipping else values)

        self._step(loss, partial(self._mean, threshold, total))

    def backward_and_sparse_update(
        self,
        loss: Tensor,
        threshold: int = _THRESHOLD,
        spars: float = 0.05,
        topK: bool = False,
        corr: bool = True,
    ) -> None:
        """`backward_and_update(loss, threshold)`, in which only the large values travel.

        Args:
            spars: The least magnitude that is sent.
            topK: Makes `spars` the share of each bucket that is sent.
            corr: Add what a rank has not sent to its next gradient.
        """

        def total(values: Array, parameters: Sequence[Tensor]) -> Array:
            parts = dict(zip(parameters, parted(values, [x.data for x in parameters]), strict=True))
            if corr:
                for x in parts.keys() & self._residuals.keys():
                    parts[x] += self._residuals[x]
                self._residuals |= parts
            return sparse_sum(values, spars, topK)

        self._step(loss, partial(self._mean, threshold, total))

    def backward_and_partial_update(self, loss: Tensor, threshold: int = _THRESHOLD) -> None:
        """Each rank applies its own gradients of `loss`. Then one bucket of the weights is averaged.

        The buckets take turns, and have about `threshold` values.
        """

        def own(gradients: Gradients) -> Gradients:
            with world().meeting(Task.UPDATING_ITS_WEIGHTS):
                is_stale = self._replicas.agree(gradients, may_drift=True).is_stale[self.global_rank]
                self._replicas.apart.update(self._replicas.trained())
                return {} if is_stale else gradients

        if self._step(loss, own) and (weights := self._replicas.trained()):
            groups = list(buckets([x.size() for x in weights], threshold))
            chosen = [weights[position] for position in groups[self.partial % len(groups)]]
            self.partial = (self.partial + 1) % len(groups)
            self._sum(chosen, lambda x: dense_sum(x, self._buffer_size) / self.world_size)

    def _step(self, loss: Tensor, reduce: Callable[[Gradients], Gradients]) -> bool:
        """Whether the batch ended a step."""
        self.opt._reduce = reduce
        try:
            self.opt(loss)
        finally:
            self.opt._reduce = None
        if is_done := not self.opt._batches:
            self._replicas.settle()
        return is_done

    def _mean(self, threshold: int, total: BucketSum, gradients: Gradients) -> Gradients:
        with world().meeting(Task.UPDATING_ITS_WEIGHTS):
            parameters, is_stale = self._replicas.agree(gradients, may_drift=False)
            count = is_stale.count(False)
            own = {} if count and is_stale[self.global_rank] else gradients
            means: dict[Tensor, Array] = {}
            for positions in buckets([x.size() for x in parameters], threshold):
                group = [parameters[position] for position in positions]
                arrays = [own[x] if x in own else np.zeros(x.shape, wide_type(x)) for x in group]
                values = total(joined(arrays), group)
                values /= count or self.world_size
                means.update(zip(group, parted(values, arrays), strict=True))
            return means

    def update(self, param: Tensor, grad: Tensor) -> None:
        """Update `param` by `grad`, which has been summed over the ranks. `opt.step()` ends the batch."""
        self.opt.update(param, constant(np.asarray(array_from(grad) / self.world_size)))

    def all_reduce(self, tensor: Values) -> None:
        """Replace the values of `tensor`, or of an array, with their sum over the ranks."""
        self.fused_all_reduce([tensor])

    def fused_all_reduce(self, tensor: Sequence[Values], send: bool = True) -> None:
        """`all_reduce` of each item in the list `tensor`.

        SINGA's calls without `send` only fill a buffer, and here do nothing.
        """
        if send:
            self._sum(tensor, partial(dense_sum, most=self._buffer_size))

    def all_reduce_half(self, tensor: Values) -> None:
        """`all_reduce(tensor)`, in which the values travel as float16."""
        self.fused_all_reduce_half([tensor])

    def fused_all_reduce_half(self, tensor: Sequence[Values], send: bool = True) -> None:
        """`fused_all_reduce(tensor, send)`, in which the values travel as float16."""
        if send:
            self._sum(tensor, half_sum)

    def sparsification(self, tensor: Values, accumulation: Values | None, spars: float, topK: bool) -> None:
        """`all_reduce(tensor)` of the values that `spars` and `topK` choose in `backward_and_sparse_update`.

        `accumulation` is added first, and gets what has not been sent.
        """
        self.fused_sparsification([tensor], accumulation, spars, topK)

    def fused_sparsification(
        self, tensor: Sequence[Values], accumulation: Values | None, spars: float, topK: bool
    ) -> None:
        """`sparsification` of the list `tensor` as one vector, with `accumulation`, `spars` and `topK`."""

        def total(values: Array) -> Array:
            if accumulation is None:
                return sparse_sum(values, spars, topK)
            if (size := array_from(accumulation).size) != values.size:
                raise InputError(f"the accumulation has {size} values; expected {values.size}")
            values += array_from(accumulation).ravel()
            result = sparse_sum(values, spars, topK)
            _overwrite(accumulation, values)
            return result

        self._sum(tensor, total)

    def wait(self) -> None:
        """No effect: every sum is complete when its call returns."""

    def _sum(self, tensors: Sequence[Values], total: Callable[[Array], Array]) -> None:
        for x in tensors:
            if not isinstance(x, Tensor | np.ndarray):
                raise InputError(
                    f"a sum is made in place, in a Tensor or an array, not in a {type(x).__name__}"
                )
        arrays, ranks = [array_from(x) for x in tensors], world()
        with ranks.meeting(Task.REDUCING_A_TENSOR):
            kinds = ranks.gather(", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays))
            if len(set(kinds)) > 1:
                raise InputError(f"the ranks sum different tensors: {'; '.join(dict.fromkeys(kinds))}")
            for x, values in zip(
                tensors, parted(total(joined(arrays)), arrays) if arrays else (), strict=True
            ):
                _overwrite(x, values)

    def _share(self, model: Layer) -> None:
        """Give every rank the first one's weights."""
        with world().meeting(Task.SHARING_A_MODEL):
            self._replicas.follow(model)
            self._replicas.agree((), may_drift=True)
            self._replicas.settle()

    def _moment(self) -> list[Any]:
        """The same on all ranks of a job that have taken as many batches."""
        return [world().job, int(self.opt.step_counter), self.opt._batches]

    def _snapshot(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        is_own = self.opt._batches or self._residuals or self._replicas.apart
        return self.opt._snapshot(tensors) | {
            "rank": (self.global_rank, self.world_size) if is_own else None,
            "partial": self.partial,
            "apart": [name for name, x in tensors.items() if x in self._replicas.apart],
            "residuals": {name: self._residuals[x] for name, x in tensors.items() if x in self._residuals},
        }

    def _resume(self, saved: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.opt._resume(saved, tensors)
        if saved.get("rank") not in (None, (self.global_rank, self.world_size)):
            warnings.warn(
                "rank {} of {} resumes from what rank {} of {} held alone, and so not exactly; ".format(
                    self.global_rank, self.world_size, *saved["rank"]
                )
                + "save on every rank, and resume with as many",
                stacklevel=4,
            )
        self.partial = saved.get("partial", 0)
        self._replicas.apart = {tensors[name] for name in saved.get("apart", ()) if name in tensors}
        self._residuals = {
            tensors[name]: x for name, x in saved.get("residuals", {}).items() if name in tensors
        }
