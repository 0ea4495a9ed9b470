"""What to train on: the next token of a text, or the outputs of a teacher."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sonnx_q import autograd
from sonnx_q.eager.tensor import Tensor, constant
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32, Array, is_float
from sonnx_q.generation.whole import WholeSequences
from sonnx_q.graph.source import Source
from sonnx_q.report.outputs import are_logits
from sonnx_q.runtime.feed_files import FeedFiles
from sonnx_q.sonnx.rep import Rep
from sonnx_q.sonnx.sonnx_model import SONNXModel
from sonnx_q.tuning.language import logits_of, next_token_loss, windows_of
from sonnx_q.tuning.loop import Task

_TOKENS = 256


def on_text(
    net: SONNXModel,
    decoder: WholeSequences,
    teacher: WholeSequences | None,
    files: Sequence[Path],
    tokens: int | None,
    batch_size: int,
) -> Task:
    longest = decoder.context_length or np.inf
    if tokens and tokens > longest:
        raise InputError(f"--tokens is {tokens}, and the model's context length {longest}")
    if batch_size > 1 and not all(each.takes_batches for each in (decoder, teacher or decoder)):
        raise InputError("the file takes one sequence at a time; use --accumulate in place of --batch-size")
    windows = windows_of(files, decoder, tokens or int(min(_TOKENS, longest)))
    batches = [windows[first : first + batch_size] for first in range(0, len(windows), batch_size)]
    identity = _identity(net, batches, decoder.path, teacher.path if teacher else None)
    if teacher is None:
        return Task(net, batches, lambda ids: next_token_loss(net, decoder, ids), identity)
    rep = Rep(teacher.path)

    def loss(batch: Array) -> Tensor:
        ids = batch[:, :-1]
        [wanted] = rep.run(teacher.feed(ids), [teacher.logits])
        return autograd.kl_divergence(logits_of(net, decoder, ids), wanted.reshape(ids.size, -1))

    return Task(net, batches, loss, identity)


def on_feeds(
    net: SONNXModel, path: Path, teacher: Path, paths: Sequence[Path], batch_size: int | None
) -> Task:
    """Outputs named logits are compared by KL divergence, and others by relative squared error."""
    model, rep = Source(path).model(inner_types=False), Rep(teacher)
    feeds = list(FeedFiles(paths, model, batch_size).inputs())
    names, inputs = [y.name for y in net.sg_ir.outputs], [x.name for x in net.sg_ir.inputs]
    if set(inputs) != set(rep.input_names) or len(names) != len(rep.output_names):
        theirs = f"{', '.join(rep.input_names)} to {', '.join(rep.output_names)}"
        raise InputError(
            f"the teacher goes from {theirs}; expected {', '.join(inputs)} to {', '.join(names)}"
        )
    asked = names if set(names) == set(rep.output_names) else None

    def loss(feed: Mapping[str, Any]) -> Tensor:
        triples = zip(
            names, net.forward(*(constant(feed[x]) for x in inputs)), rep.run(feed, asked), strict=True
        )
        terms = [
            _distance(*each)
            for each in triples
            if isinstance(each[2], np.ndarray) and is_float(each[2].dtype)
        ]
        if not terms:
            raise InputError("the model has no output of floats to compare with the teacher's")
        return sum(terms[1:], terms[0])

    arrays = (np.asarray(x) for feed in feeds for x in feed.values())
    return Task(net, feeds, loss, _identity(net, arrays, path, teacher))


def _distance(name: str, y: Tensor, wanted: Array) -> Tensor:
    if y.shape != wanted.shape:
        raise InputError(f"the output {name!r} has shape {y.shape}, and the teacher's {wanted.shape}")
    y, wanted = y.as_type(FLOAT32), wanted.astype(FLOAT32)
    if are_logits(name, wanted):
        return autograd.kl_divergence(y, wanted)
    return autograd.mse_loss(y, constant(wanted)) / float(np.mean(np.square(wanted)) or 1)


def _identity(net: SONNXModel, data: Iterable[Array], *files: Path | None) -> bytes:
    """The checkpoint has its own digests of the frozen weights."""
    digest = hashlib.sha256(repr([(name, x.shape) for name, x in net.get_params().items()]).encode())
    digest.update(
        repr([net.sg_ir._imported.structure.lora, *(x and x.stat().st_size for x in files)]).encode()
    )
    for array in data:
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.digest()
