"""What each file of a language model is fed as it reads text, for tools that run those files themselves."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.generation import roles
from sonnx_q.generation.companions import features_of, feed_of
from sonnx_q.generation.config import Config
from sonnx_q.generation.context import Context
from sonnx_q.generation.decoder import Decoder, State
from sonnx_q.generation.documents import documents, texts_in
from sonnx_q.generation.files import Files, find_files
from sonnx_q.generation.model import LanguageModel
from sonnx_q.generation.prefix import default_prefix
from sonnx_q.generation.roles import Piece
from sonnx_q.generation.text import Tokenizer
from sonnx_q.generation.whole import WholeSequences
from sonnx_q.graph.source import ModelOrPath, Source
from sonnx_q.runtime.caches import contents_of
from sonnx_q.runtime.feeds import Port

_TOKENS_OF_AN_ANSWER = 64
_SINGLE_STEPS = 4  # of each sequence, for a graph that takes only one token behind a past


class Sample(NamedTuple):
    """One sequence."""

    ids: Array
    source: Array | None = None
    """The tokens or the features that an encoder reads."""


class Reader:
    """Makes samples for a model, and the feeds by which its files read them."""

    def __init__(self, files: Files, tokens: int = 256) -> None:
        self._files, self._config = files, Config(files.folder)
        self._length = min(tokens, self._config.context_length or tokens)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._files, self._config, None, "exact")

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after any text."""
        tokenizer = Tokenizer(self._files.folder)
        framed, bare = (tokenizer.encode("a", add_special_tokens=adds) for adds in (True, False))
        start = framed.index(bare[0]) if bare else len(framed)
        return framed[:start], framed[start + len(bare) :]

    def windows(self, texts: Sequence[Path | str]) -> list[Array]:
        """The documents end to end, cut to length. Each row starts and ends as a text does."""
        (before, after), ends = self._frame, self._config.token_ids("eos_token_id")[:1]
        joined: list[int] = []
        for ids in documents(texts, self._files.folder):
            joined += ends if joined and joined[-1:] != ends else []
            joined += ids[len(before) :] if ids[: len(before)] == before else ids
        if after and joined[-len(after) :] == after:
            del joined[-len(after) :]
        if not joined:
            raise InputError("the text is empty")
        step = max(self._length - len(before) - len(after), 1)
        return [np.array(before + joined[i : i + step] + after) for i in range(0, len(joined), step)]

    def of_inputs(self, rows: Sequence[Array]) -> list[Sample]:
        """From windows or features. The decoder of an encoder-decoder reads the model's own answer."""
        return [self._answered(row) if self._files.encoder else Sample(row) for row in rows]

    def _answered(self, source: Array) -> Sample:
        assert self._decoder.encoder is not None
        if self._decoder.encoder.features and source.dtype.kind == "i":
            raise InputError(
                f"the model's encoder takes no text, but {self._decoder.encoder.features.name!r}"
            )
        context = Context(self._decoder, self._decoder.encoder.encoded(source))
        tokenizer = (
            Tokenizer(self._files.folder) if (self._files.folder / "tokenizer.json").exists() else None
        )
        ids = new = default_prefix(self._config, tokenizer, context)
        context.rewind(0)
        ends, most = self._config.token_ids("eos_token_id"), min(self._length, _TOKENS_OF_AN_ANSWER)
        while len(ids) < most and (new := [int(context.feed(new).argmax())])[0] not in ends:
            ids = ids + new
        return Sample(np.array(ids), source)

    def written(self, count: int) -> list[Sample]:
        """Text that a decoder draws from its own distribution, each behind another first token."""
        model, start = LanguageModel(self._files.folder, file=self._files.decoder), []
        with suppress(InputError):  # there is no tokenizer
            start = self._frame[0]
        # A tokenizer gives its lowest ids to special tokens and bytes, and the next to common words.
        size = model.vocabulary_size or self._config.size("vocab_size") or 2
        firsts = np.random.default_rng(count).integers(size // 50, size // 5 + 1, count).tolist()
        prompts = [[*start, first] for first in firsts]
        plain: dict[str, Any] = {
            "temperature": 1,
            "top_k": 0,
            "top_p": 1,
            "min_p": 0,
            "repetition_penalty": 1,
        }
        most = self._length - len(prompts[0])
        texts = model.generate_batch(prompts, max_tokens=most, seed=count, end_tokens=[], **plain)
        return [Sample(np.array(prompt + text.tokens)) for prompt, text in zip(prompts, texts, strict=True)]

    def feeds(self, name: str, samples: Sequence[Sample]) -> Iterator[dict[str, Array]]:
        """For one of the model's files. Nothing of the model is held once they have been read."""
        model = Source(self._files.folder / name).model(inner_types=False)
        ports = {str(x.name): Port(x) for x in model.graph.inputs if x.const_value is None}
        whole = None
        if len(self._files.names) == 1 and roles.BRANCH not in ports:
            with suppress(UnsupportedError):
                whole = WholeSequences(self._files.folder, name)
        for sample in samples:
            if whole is not None:
                yield whole.feed(sample.ids[None])
            elif name in (self._files.encoder, self._files.embedding):
                yield _of_companion(
                    ports, sample.ids if name == self._files.embedding else np.asarray(sample.source)
                )
            else:
                yield from self._steps(name, ports, sample)
        vars(self).pop("_decoder", None)

    def _steps(self, name: str, ports: Mapping[str, Port], sample: Sample) -> Iterator[dict[str, Array]]:
        """A first run on the whole sequence, and later runs behind a part of it, if the file has them."""
        decoder, ids = self._decoder, sample.ids[None]
        encoded = (
            decoder.encoder.encoded(sample.source) if decoder.encoder and sample.source is not None else {}
        )

        def feed(state: State, new: Array) -> dict[str, Array]:
            given = decoder.inputs(state, new)
            return {key: np.array(contents_of(given[key]), port.dtype) for key, port in ports.items()}

        files, length = self._files, len(sample.ids)
        if name == (files.first_decoder or files.decoder) and decoder.takes_prompts():
            yield feed(decoder.start(encoded), ids)
            if roles.BRANCH not in ports:
                return
        state, seen = decoder.start(encoded), 0
        if decoder.takes_pieces(encoded) and length > 1 and roles.BRANCH not in ports:
            yield feed(decoder.step(state, ids[:, :1])[1], ids[:, 1:])
            return
        for stop in sorted({*np.linspace(1, length - 1, _SINGLE_STEPS, dtype=int).tolist()} - {0, length}):
            while seen < stop:
                size = stop - seen if decoder.takes_pieces(encoded) else 1
                state, seen = decoder.step(state, ids[:, seen : seen + size])[1], seen + size
            yield feed(state, ids[:, stop : stop + 1])


def _of_companion(ports: Mapping[str, Port], source: Array) -> dict[str, Array]:
    tokens = (
        source[None]
        if source.ndim == 1 and source.dtype.kind == "i"
        else np.zeros((1, len(source)), np.int64)
    )
    piece = Piece(tokens, np.zeros(1, np.int64), pads_left=False, rows=0)
    features = features_of(ports.values())
    given = {features.name: source[None].astype(features.dtype)} if features else {}
    return feed_of([x for x in ports.values() if x is not features], piece) | given


def decoder_file(model: ModelOrPath) -> ModelOrPath:
    """A folder stands for its decoder."""
    if not (isinstance(model, str | os.PathLike) and os.path.isdir(model)):
        return model
    files = find_files(model, None)
    return files.folder / (files.first_decoder or files.decoder)


def with_text_as_feeds(source: ModelOrPath, model: ir.Model, data: Any) -> Any:
    """`data`, or feeds if it is text and `model`, which was read from `source`, takes tokens."""
    names = {x.name for x in model.graph.inputs}
    if names.isdisjoint([*roles.TOKENS, "inputs_embeds"]) or not (texts := texts_in(data)):
        return data
    if not isinstance(source, str | os.PathLike):
        raise InputError("text needs the model's path, to find its tokenizer; a ModelProto has none")
    reader = Reader(files := find_files(source, None))
    name = files.first_decoder or files.decoder
    name = next((x for x in files.names if (files.folder / x).samefile(source)), name)
    return reader.feeds(name, reader.of_inputs(reader.windows(texts)))
