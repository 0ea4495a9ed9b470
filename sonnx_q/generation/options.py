"""The settings of one generation: the caller's where given, and else the folder's."""

import logging
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple, TypedDict

from sonnx_q.errors import InputError
from sonnx_q.generation.config import Config
from sonnx_q.generation.sampling import Sampling

log = logging.getLogger("sonnx_q.generation")

_UNSET_LENGTH = 20  # older releases of Transformers wrote it into every config
_NOT_IMPLEMENTED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "return_timestamps": False,
}
"""A folder's settings that have no effect here, with the values at which they have none anywhere."""


class Options(TypedDict, total=False):
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    end_tokens: Sequence[int] | None
    prefix: str | Sequence[int] | None
    template_variables: Mapping[str, Any] | None


class Settings(NamedTuple):
    sampling: Sampling
    max_tokens: int | None
    max_length: int | None
    """Of the prompt and the new tokens together."""
    seed: int | None
    stop: list[str]
    end_tokens: set[int]
    suppressed: list[int]
    suppressed_at_first: list[int]


def settings_of(options: Options, config: Config) -> Settings:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"there is no option {min(unknown)!r}; expected {', '.join(Options.__annotations__)}")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    for name in ("max_tokens", "seed"):
        if not isinstance(value := given.get(name, 0), numbers.Integral) or value < 0:
            raise InputError(f"{name} is {value!r}; expected an integer from 0 up")
    stop = given.get("stop", config.get("stop_strings") or [])
    stop = [stop] if isinstance(stop, str) else stop
    if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
        raise InputError(f"stop is {stop!r}; expected strings that are not empty")
    ends = given.get("end_tokens", config.token_ids("eos_token_id"))
    if not isinstance(ends, Sequence) or not all(isinstance(token, numbers.Integral) for token in ends):
        raise InputError(f"end_tokens is {ends!r}; expected a list of token ids")
    max_tokens = given.get("max_tokens", config.size("max_new_tokens"))
    max_length = config.size("max_length")
    return Settings(
        _sampling(given, config),
        max_tokens,
        max_length if max_tokens is None and max_length != _UNSET_LENGTH else None,
        given.get("seed"),
        list(stop),
        set(ends),
        config.token_ids("suppress_tokens"),
        config.token_ids("begin_suppress_tokens"),
    )


def _sampling(given: Mapping[str, Any], config: Config) -> Sampling:
    """Decoding is greedy unless the folder says `do_sample`, or the caller says how to sample."""
    names = [field.name for field in fields(Sampling)]
    chosen = {name: value for name in names if (value := given.get(name, config.get(name))) is not None}
    if config.get("do_sample") or given.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        chosen.setdefault("temperature", 1.0)
        return Sampling(**chosen)
    return Sampling(chosen.get("repetition_penalty", 1.0))


def warn_of_ignored_settings(config: Config) -> None:
    found = {name: config.get(name) for name in _NOT_IMPLEMENTED}
    if ignored := [f"{name}={x}" for name, x in found.items() if x not in (None, _NOT_IMPLEMENTED[name])]:
        log.warning("the model's folder asks for %s, which generation ignores", ", ".join(ignored))
