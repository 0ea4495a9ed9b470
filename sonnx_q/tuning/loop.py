"""The training loop. All that it does follows from its settings and the step, so it can be resumed."""

import hashlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sonnx_q import opt
from sonnx_q.eager.tape import differentiating, no_record
from sonnx_q.eager.tensor import Tensor
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array
from sonnx_q.layer import checkpoint
from sonnx_q.opt.ranks import world
from sonnx_q.report.progress import Tracker
from sonnx_q.sonnx.sonnx_model import SONNXModel

_WARM_UP_SHARE, _CLIP_NORM = 0.05, 1.0


class Task(NamedTuple):
    net: SONNXModel
    batches: Sequence[Any]
    loss: Callable[[Any], Tensor]
    identity: bytes
    """Of the data, and of whatever else the losses depend on."""


class Schedule(NamedTuple):
    steps: int | None
    """By default, as many as read each batch once."""
    learning_rate: float
    accumulate: int
    held_back: float
    seed: int


class Saving(NamedTuple):
    path: Path
    every: int
    resumes: bool


class Outcome(NamedTuple):
    steps: int
    resumed_at: int
    training_batches: int
    held_back_batches: int
    held_back_before: float
    held_back_after: float


def train(task: Task, schedule: Schedule, saving: Saving, tracker: Tracker) -> Outcome:
    """The last batches are held back. Dropout is off, and BatchNormalization keeps its statistics."""
    net, ranks = task.net, world()
    kept = len(task.batches) - max(1, round(schedule.held_back * len(task.batches)))
    if kept < 1:
        raise InputError(
            f"the data makes {len(task.batches)} batch; one must be held back and one trained on"
        )
    per_step = schedule.accumulate * ranks.size
    steps = schedule.steps or math.ceil(kept / per_step)
    warm_up = int(_WARM_UP_SHARE * steps)
    rate = opt.WarmUp(opt.CosineDecay(schedule.learning_rate, steps - warm_up), warm_up)
    adam = opt.AdamW(rate, weight_decay=0, clip_norm=_CLIP_NORM, accumulate=schedule.accumulate)
    net.eval()
    net.set_optimizer(opt.DistOpt(adam) if ranks.size > 1 else adam)

    # Any number of ranks may go on, as long as a step has the same batches.
    settings = repr(schedule._replace(steps=steps, accumulate=per_step)).encode()
    identity = np.frombuffer(hashlib.sha256(task.identity + settings).digest(), np.uint8)
    first, before = _resumed(net, saving, identity) or (0, held_back_loss(task, kept, tracker))
    for step in tracker.track(range(first, steps), "training", steps - first):
        for position in range(step * per_step + ranks.rank, (step + 1) * per_step, ranks.size):
            order = np.random.default_rng([schedule.seed, position // kept]).permutation(kept)
            with differentiating():
                net.optimizer(loss := task.loss(task.batches[order[position % kept]]))
        tracker.note("training", f"loss {float(loss):.4g}")
        if (step + 1) % saving.every == 0 and step + 1 < steps and ranks.rank == 0:
            _save(net, saving.path, {"step": step + 1, "before": np.float64(before), "identity": identity})
    return Outcome(steps, first, kept, len(task.batches) - kept, before, held_back_loss(task, kept, tracker))


def held_back_loss(task: Task, first: int, tracker: Tracker) -> float:
    ranks = world()
    own = task.batches[first:][ranks.rank :: ranks.size]
    with no_record():
        losses = [float(task.loss(batch)) for batch in tracker.track(own, "held-back loss", len(own))]
    return ranks.mean(sum(losses) / max(len(own), 1), len(own))


def _save(net: SONNXModel, path: Path, progress: dict[str, Any]) -> None:
    """The earlier checkpoint stays until this one is whole."""
    newer = path.with_name(f".{path.name}.new")
    newer.unlink(missing_ok=True)
    net.save_states(newer, progress, frozen=False)
    newer.replace(path)


def _resumed(net: SONNXModel, saving: Saving, identity: Array) -> tuple[int, float] | None:
    if not saving.path.exists():
        return None
    if not saving.resumes:
        raise InputError(f"{saving.path} is left from an earlier run; go on with --resume, or remove it")
    stored = checkpoint.read(saving.path).aux_states.get("identity")
    if stored is None or not np.array_equal(stored.data, identity):
        raise InputError(f"{saving.path} is from a run with another model, other data or other settings")
    progress = net.load_states(saving.path)
    return int(progress["step"]), float(progress["before"])
