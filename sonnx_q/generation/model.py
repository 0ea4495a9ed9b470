"""`LanguageModel`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypeAlias, Unpack

import numpy as np

from sonnx_q.errors import InputError, SonnxError
from sonnx_q.formats.dtypes import Array
from sonnx_q.generation.batch import obstacle
from sonnx_q.generation.chat import ChatTemplate, Messages, special_tokens
from sonnx_q.generation.config import Config
from sonnx_q.generation.context import Context, belongs_to, token_ids
from sonnx_q.generation.decoder import Decoder
from sonnx_q.generation.decoding import Request, finish_together
from sonnx_q.generation.files import find_files
from sonnx_q.generation.options import Options, Settings, log, settings_of, warn_of_ignored_settings
from sonnx_q.generation.prefix import default_prefix
from sonnx_q.generation.stream import Generation
from sonnx_q.generation.text import Tokenizer

Prompt: TypeAlias = str | Messages | Sequence[int] | Array
_MOST_IN_A_BATCH = 16


class LanguageModel:
    """A decoder or an encoder-decoder. All its contexts share the weights, and may be used in any threads.

    Text and hub names need the extra `text`. See docs/generation.md.

    Args:
        source: A folder, a name on the Hugging Face hub, or an .onnx file.
        threads: As for `prepare`.
        precision: As for `prepare`.
        file: Chooses among a folder's variants, such as "model_q4.onnx".

    Raises:
        UnsupportedError: If the graph has an input that generation cannot fill.

    Example:
        >>> lm = sonnx_q.LanguageModel("lm", precision="fast")
        >>> answer = lm.generate([{"role": "user", "content": "Hello"}], max_tokens=20).finish().text
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        threads: int | None = None,
        precision: str = "exact",
        *,
        file: str | None = None,
    ) -> None:
        self._files, self._options = find_files(source, file), (threads, precision)
        self._config = Config(self._files.folder)
        self._decoder = Decoder(self._files, self._config, threads, precision)
        warn_of_ignored_settings(self._config)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(LanguageModel, file=self._files.decoder), (self._files.folder, *self._options)

    @property
    def context_length(self) -> int | None:
        """The most tokens in a context, if the config or the graph sets a limit."""
        return self._decoder.context_length

    @property
    def vocabulary_size(self) -> int | None:
        """The length of the logits, if the graph tells it."""
        return self._decoder.graph.vocabulary_size

    @property
    def source_shape(self) -> tuple[int | None, ...] | None:
        """What the encoder takes of one sequence: (None,) for tokens, or the shape of its features."""
        if (encoder := self._decoder.encoder) is None:
            return None
        port = encoder.features
        return tuple(map(port.size, range(1, len(port.shape or ())))) if port else (None,)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._files.folder)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._files.folder)

    def encode(
        self, prompt: str | Messages, template_variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The token ids of `prompt`.

        Text gets the tokenizer's special tokens. Messages go through the chat template, with
        `template_variables`.
        """
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt, add_special_tokens=True)
        text = self._template.prompt(prompt, template_variables or {})
        return self._tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the token `ids`, without special tokens."""
        return self._tokenizer.decode(token_ids(ids, self.vocabulary_size)) if len(ids) else ""

    def context(self, source: Prompt | None = None) -> Context:
        """An empty `Context`. That of an encoder-decoder is about `source`: text, token ids or features."""
        encoder = self._decoder.encoder
        if encoder is None and source is not None:
            raise InputError("the model has no encoder, so its context takes no source; `feed` it tokens")
        if encoder is not None and source is None:
            raise InputError("the model is an encoder-decoder, so its context needs a source to encode")
        if encoder is None or source is None:
            return Context(self._decoder, {})
        return Context(self._decoder, encoder.encoded(np.asarray(self._read(source, {}))))

    def generate(
        self, prompt: Prompt, *, context: Context | None = None, **options: Unpack[Options]
    ) -> Generation:
        """Text that continues a prompt, as a `Generation` that computes each piece when it is asked for.

        An option that is left out has the folder's value:

        - `max_tokens`: the most new tokens.
        - `temperature` (0 is greedy), `top_k`, `top_p`, `min_p`, `repetition_penalty` and `seed`.
        - `stop`: strings before which the text ends. `end_tokens`: ids that end it.
        - `prefix`: text or ids with which the answer starts.
        - `template_variables`: for the chat template, such as `tools`.

        Args:
            prompt: Text, chat messages or token ids. An encoder-decoder encodes it, or its features.
            context: One to reuse. It is rewound to what it shares with the prompt, and only the rest is fed.
            **options: Those above.

        Raises:
            InputError: If the prompt is longer than the context length, or an option is out of range.
        """
        if context is not None and not belongs_to(context, self._decoder):
            raise InputError("`context` must come from this model's `context()`")
        if context is not None and self._decoder.encoder:
            raise InputError("an encoder-decoder makes a new context for each prompt, and takes no `context`")
        return Generation(self._request(prompt, options, context=context), lambda: self._tokenizer)

    def generate_batch(self, prompts: Sequence[Prompt], **options: Unpack[Options]) -> list[Generation]:
        """A finished `Generation` for each of `prompts`, with the `options` of `generate`.

        Sequences take each token together, so the weights are read once for all.
        """
        if isinstance(prompts, str) or not isinstance(prompts, Sequence | np.ndarray):
            raise InputError(f"expected a list of prompts, not {type(prompts).__name__}")
        requests = [self._request(prompt, options, row) for row, prompt in enumerate(prompts)]
        reason = obstacle(self._decoder)
        for first in range(0, len(requests), _MOST_IN_A_BATCH):
            group = requests[first : first + _MOST_IN_A_BATCH]
            if not obstacle(self._decoder) and finish_together(self._decoder, group) > 1:
                reason = "their lengths differ, and it has no inputs to make up for that"
            for request in group:
                request.finish()
                request.context = None  # or the results would hold their KV caches
        if reason and len(requests) > 1:
            log.warning("the model cannot take these prompts as one batch, since %s", reason)
        return [Generation(request, lambda: self._tokenizer) for request in requests]

    def _read(self, prompt: Prompt, options: Options) -> list[int] | Array:
        """Token ids, or an encoder's features."""
        if (encoder := self._decoder.encoder) and encoder.features:
            if not isinstance(prompt, np.ndarray) or prompt.dtype.kind not in "fV":
                wanted = f"{encoder.features.name!r} of shape {encoder.features.shape}"
                raise InputError(f"the model's encoder takes an array of floats, {wanted}")
            return prompt
        first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
        if isinstance(first, str | list):
            raise InputError("a prompt is a text, messages or token ids; `generate_batch` takes several")
        given: Any = prompt
        if isinstance(prompt, str) or isinstance(first, Mapping):
            start = self._config.token_ids("bos_token_id")[:1]
            given = self.encode(given, options.get("template_variables")) or start
        return token_ids(given, self.vocabulary_size)

    def _request(
        self, prompt: Prompt, options: Options, row: int = 0, context: Context | None = None
    ) -> Request:
        settings, source = settings_of(options, self._config), self._read(prompt, options)
        prefix = options.get("prefix")
        if isinstance(prefix, str):
            prefix = self._tokenizer.encode(prefix, add_special_tokens=False)
        ids = [] if prefix is None or not np.size(prefix) else token_ids(prefix, self.vocabulary_size)
        if not self._decoder.encoder:
            ids = [*source, *ids]
        if self.context_length is not None and len(ids) > self.context_length:
            raise InputError(f"the prompt has {len(ids)} tokens; the context length is {self.context_length}")
        if (longest := settings.max_length) and longest != self.context_length and len(ids) >= longest:
            raise InputError(
                f"the prompt has {len(ids)} tokens, and the folder's max_length is {longest}; give max_tokens"
            )

        def begin() -> tuple[Context, list[int]]:
            own = self.context(source if self._decoder.encoder else None) if context is None else context
            return own, list(ids) or default_prefix(self._config, tokenizer, own)

        tokenizer = self._tokenizer if settings.stop else None
        with suppress(SonnxError):  # raised again if text is asked for
            tokenizer = self._tokenizer
        if tokenizer:
            settings = self._with_special_ends(settings, options, tokenizer)
        random = np.random.default_rng(None if settings.seed is None else [settings.seed, row])
        return Request(begin, settings, random, tokenizer, self.context_length)

    def _with_special_ends(self, settings: Settings, options: Options, tokenizer: Tokenizer) -> Settings:
        """A chat model's end of turn is often named only as its tokenizer's eos_token."""
        own = (
            special_tokens(self._files.folder).get("eos_token") if options.get("end_tokens") is None else None
        )
        found = (tokenizer.special_token(text) for text in (*settings.stop, own) if text)
        return settings._replace(end_tokens=settings.end_tokens | {n for n in found if n is not None})
