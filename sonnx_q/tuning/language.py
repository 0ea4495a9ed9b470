"""Text as training data, and a language model's losses on it."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from sonnx_q import autograd
from sonnx_q.eager.tensor import Tensor, constant
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array
from sonnx_q.generation.chat import ChatTemplate
from sonnx_q.generation.text import Tokenizer
from sonnx_q.generation.whole import WholeSequences
from sonnx_q.sonnx.sonnx_model import SONNXModel

TEXT_SUFFIXES = (".txt", ".md", ".jsonl")


def text_files(paths: Sequence[Path]) -> list[Path]:
    """Of folders, those with a suffix of text, at any depth."""
    inside = ([*sorted(path.rglob("[!.]*"))] if path.is_dir() else [path] for path in paths)
    return [file for files in inside for file in files if file.suffix.lower() in TEXT_SUFFIXES]


def windows_of(files: Sequence[Path], decoder: WholeSequences, tokens: int) -> Array:
    """The documents end to end, in rows of `tokens` and the one that follows them."""
    ends = decoder.config.token_ids("eos_token_id")[:1]
    documents = [
        np.array(ids + ends * (ids[-1:] != ends)) for ids in _documents(files, decoder.files.folder) if ids
    ]
    joined = np.concatenate([np.zeros(0, np.int64), *documents])
    if len(joined) <= 2 * tokens:
        raise InputError(f"the text has {len(joined)} tokens; two sequences of {tokens} need more")
    return np.lib.stride_tricks.sliding_window_view(joined, tokens + 1)[::tokens]


def _documents(files: Sequence[Path], folder: Path) -> Iterator[list[int]]:
    tokenizer, template = Tokenizer(folder), None
    for file in files:
        try:
            text = file.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{file} is not UTF-8: {error}") from error
        if file.suffix.lower() != ".jsonl":
            yield tokenizer.encode(text, add_special_tokens=True)
            continue
        for number, line in ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()):
            try:
                match json.loads(line):
                    case {"messages": [*messages]}:
                        template = template or ChatTemplate(folder)
                        chat = template.prompt(messages, {"add_generation_prompt": False})
                        yield tokenizer.encode(chat, add_special_tokens=False)
                    case {"text": str(document)}:
                        yield tokenizer.encode(document, add_special_tokens=True)
                    case _:
                        raise InputError('expected an object with "text" or "messages"')
            except ValueError as error:
                raise InputError(f"{file}, line {number}: {error}") from error


def logits_of(net: SONNXModel, decoder: WholeSequences, ids: Array) -> Tensor:
    """[tokens of all sequences, vocabulary]"""
    logits = net.forward(*map(constant, decoder.feed(ids).values()), op_name=decoder.logits)
    return logits.reshape([ids.size, -1])


def next_token_loss(net: SONNXModel, decoder: WholeSequences, ids: Array) -> Tensor:
    return autograd.softmax_cross_entropy(logits_of(net, decoder, ids[:, :-1]), constant(ids[:, 1:].ravel()))
