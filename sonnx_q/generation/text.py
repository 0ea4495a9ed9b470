"""Tokens to text and back, by the folder's tokenizer.json."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.generation.files import extra

_BROKEN = "\ufffd"
"""What the first bytes of a character decode to."""
_MOST_TOKENS_IN_A_CHARACTER = 4


def _whole_texts(tokenizer: Any) -> Any:
    """Without the file's truncation and padding. tokenizers 1.0 says so differently."""
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        if not (path := folder / "tokenizer.json").is_file():
            raise InputError(f"text needs a tokenizer, and there is no {path}")
        tokenizers = extra("tokenizers")
        try:
            self._tokenizer = _whole_texts(tokenizers.Tokenizer.from_file(str(path)))
        except Exception as error:  # it raises nothing narrower
            raise InvalidModelError(f"cannot read {path}: {error}") from error

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {error}") from error
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)

    def special_token(self, text: str) -> int | None:
        """The id of a token that `decode` leaves out."""
        token = self._tokenizer.token_to_id(text)
        return None if token is None or self.decode([token]) else token


class Detokenizer:
    """Text as tokens arrive. Each is decoded behind those before it, which decide its spaces and bytes."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        tails = (before[-n:] for n in range(1, _MOST_TOKENS_IN_A_CHARACTER + 1))
        self._window = list(next((ids for ids in tails if not self._decode(ids).startswith(_BROKEN)), ()))
        self._sent_tokens, self._sent = len(self._window), len(self._decode(self._window).rstrip(_BROKEN))

    def add(self, token: int) -> str:
        """What ends in the middle of a character waits for the rest."""
        self._window.append(token)
        text = self._decode(self._window)
        new = text.rstrip(_BROKEN)[self._sent :]
        self._sent += len(new)
        if new and not text.endswith(_BROKEN):
            del self._window[: self._sent_tokens]
            self._sent_tokens, self._sent = len(self._window), len(self._decode(self._window))
        return new


class StopStrings:
    """Holds back text that may be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self.held, self.is_found = strings, "", False

    def passed(self, new: str) -> str:
        text = self.held + new
        if starts := [start for stop in self._strings if (start := text.find(stop)) >= 0]:
            self.held, self.is_found = "", True
            return text[: min(starts)]
        end = next(
            (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._strings)),
            len(text),
        )
        self.held = text[end:]
        return text[:end]
