"""What `generate` returns."""

from collections.abc import Callable, Iterator
from typing import Self

from sonnx_q.generation.decoding import Request


class Generation(Iterator[str]):
    """An iterator over the text, in pieces that are computed as they are asked for.

    It comes from `LanguageModel.generate`. The properties tell what is there so far.

    Example:
        >>> story = sonnx_q.LanguageModel("lm").generate("Once upon", max_tokens=5, end_tokens=[])
        >>> pieces = list(story)
        >>> len(story.tokens), story.finish_reason
        (5, 'max_tokens')
    """

    def __init__(self, request: Request, require_tokenizer: Callable[[], object]) -> None:
        self._request, self._require_tokenizer = request, require_tokenizer
        self._handed_out = 0

    def __next__(self) -> str:
        """The next piece of text. None ends inside a character."""
        self._require_tokenizer()
        while self._handed_out == len(self._request.pieces):
            if self.finish_reason:
                raise StopIteration
            self._request.advance()
        self._handed_out += 1
        return self._request.pieces[self._handed_out - 1]

    def __repr__(self) -> str:
        return f"<Generation of {len(self.tokens)} tokens, {self.finish_reason or 'unfinished'}>"

    def finish(self) -> Self:
        """Compute all the rest. For a prompt of token ids, this needs no tokenizer."""
        self._request.finish()
        return self

    @property
    def text(self) -> str:
        """All the pieces, joined."""
        self._require_tokenizer()
        return "".join(self._request.pieces)

    @property
    def tokens(self) -> list[int]:
        """The new ones, without an end token."""
        return self._request.ids[self._request.prompt_length :]

    @property
    def prompt_tokens(self) -> list[int]:
        """What the decoder started from."""
        return self._request.ids[: self._request.prompt_length]

    @property
    def finish_reason(self) -> str | None:
        """One of "end_token", "stop", "max_tokens" and "context_length", or None while there is more."""
        return self._request.finish_reason

    @property
    def prompt_seconds(self) -> float:
        """The time to the first token."""
        return self._request.prompt_seconds

    @property
    def tokens_per_second(self) -> float | None:
        """After the first token, and without the caller's time between pieces."""
        later = len(self.tokens) - 1 + (self.finish_reason == "end_token")
        return later / self._request.seconds if self._request.seconds else None
