"""The decoding loop, for one sequence and for a batch."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from sonnx_q.formats.dtypes import Array
from sonnx_q.generation.batch import Batch, kind_of
from sonnx_q.generation.context import Context, may_speculate, state_of
from sonnx_q.generation.decoder import Decoder
from sonnx_q.generation.options import Settings, log
from sonnx_q.generation.speculation import PromptLookup
from sonnx_q.generation.text import Detokenizer, StopStrings, Tokenizer


class Request:
    """One sequence that is being written. Nothing runs until the first `advance`."""

    def __init__(
        self,
        begin: Callable[[], tuple[Context, list[int]]],
        settings: Settings,
        random: np.random.Generator,
        tokenizer: Tokenizer | None,
        context_length: int | None,
    ) -> None:
        """`begin` gives a context, and the decoder's prompt."""
        self._begin, self._settings, self._random = begin, settings, random
        self._tokenizer, self._context_length = tokenizer, context_length
        self._lookup = PromptLookup() if settings.sampling.temperature == 0 else None
        self._stops = StopStrings(settings.stop)
        self._detokenizer: Detokenizer | None = None
        self.context: Context | None = None
        self.ids: list[int] = []
        self.prompt_length = 0
        self.pieces: list[str] = []
        self.finish_reason = "max_tokens" if settings.max_tokens == 0 else None
        self.prompt_seconds = self.seconds = 0.0

    def advance(self) -> None:
        """By one token or, after a good guess, by several. If it is interrupted, it may be called again."""
        began, is_prompt = time.perf_counter(), len(self.ids) == self.prompt_length
        if self.context is None:
            context, prompt = self._begin()
            if not self.ids:
                self._detokenizer = Detokenizer(self._tokenizer, prompt) if self._tokenizer else None
                self.ids, self.prompt_length = prompt, len(prompt)
            self.context = context
        context, known = self.context, len(self.ids)
        context.rewind(_shared_length(context.tokens, self.ids[:-1]))
        unread = self.ids[len(context) :]
        guess = self._lookup.guess(self.ids)[: self._room() - 1] if self._lookup and len(unread) == 1 else []
        guess = guess if guess and may_speculate(context, len(guess)) else []
        rows = context.feed_all(unread + guess) if guess else [context.feed(unread)]
        for logits, guessed in zip(rows, [*guess, None], strict=True):
            if self.choose(logits) != guessed or self.finish_reason:
                break
        if guess:
            context.rewind(_shared_length(context.tokens, self.ids))
        seconds = time.perf_counter() - began
        if is_prompt:
            self.prompt_seconds += seconds
        else:
            self.seconds += seconds
            if self._lookup:
                self._lookup.record(bool(guess), len(self.ids) - known, seconds)

    def finish(self) -> None:
        while not self.finish_reason:
            self.advance()

    def choose(self, logits: Array) -> int:
        settings, is_first = self._settings, len(self.ids) == self.prompt_length
        suppressed = settings.suppressed + settings.suppressed_at_first * is_first
        logits[[token for token in suppressed if token < len(logits)]] = -np.inf
        token = settings.sampling.token(logits, self.ids, self._random)
        if token in settings.end_tokens:
            self._end("end_token")
            return token
        self.ids.append(token)
        if self._detokenizer and (text := self._stops.passed(self._detokenizer.add(token))):
            self.pieces.append(text)
        if self._stops.is_found:
            self._end("stop")
        elif self._room() <= 0:
            is_full = self._context_length is not None and len(self.ids) > self._context_length
            is_done = len(self.ids) - self.prompt_length == settings.max_tokens
            self._end("context_length" if is_full and not is_done else "max_tokens")
        return token

    def _room(self) -> int:
        """For how many more tokens. The last one is never fed, so it needs no place in the context."""
        most, longest = self._settings.max_tokens, self._settings.max_length
        ends = [
            None if most is None else self.prompt_length + most,
            None if longest == self._context_length else longest,
            self._context_length and self._context_length + 1,
        ]
        return min((end for end in ends if end is not None), default=2**62) - len(self.ids)

    def _end(self, reason: str) -> None:
        self.finish_reason = reason
        self.pieces += filter(None, [self._stops.held])
        if reason == "context_length":
            log.warning("the text is cut off at the model's context length of %d", self._context_length)


def _shared_length(a: list[int], b: list[int]) -> int:
    shorter = min(len(a), len(b))
    return shorter if a[:shorter] == b[:shorter] else next(i for i in range(shorter) if a[i] != b[i])


def finish_together(decoder: Decoder, requests: Sequence[Request]) -> int:
    """Prompts are read one by one, since they fill the GEMMs alone. Gives the number of batches formed.

    A sequence that must be read again leaves its batch unfinished.
    """

    def stays(request: Request) -> bool:
        length = len(request.ids)
        return not request.finish_reason and not decoder.crosses_switch(length - 1, length)

    kinds: dict[Hashable, list[Request]] = defaultdict(list)
    for request in requests:
        if not request.finish_reason:
            request.advance()
        if stays(request) and request.context is not None:
            kinds[kind_of(decoder, state_of(request.context))].append(request)
    for active in (group for group in kinds.values() if len(group) > 1):
        batch = Batch(decoder, [state_of(each.context) for each in active if each.context is not None])
        for request in active:
            request.context = None
        while active:
            began = time.perf_counter()
            for request, logits in zip(active, batch.feed([each.ids[-1] for each in active]), strict=True):
                request.choose(logits)
            rows = [row for row, request in enumerate(active) if stays(request)]
            if 0 < len(rows) < len(active):
                batch.keep(rows)
            seconds = time.perf_counter() - began
            for request in active:
                request.seconds += seconds
            active = [active[row] for row in rows]
    return len(kinds)
