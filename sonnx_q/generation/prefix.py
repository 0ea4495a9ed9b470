"""The tokens with which the decoder of an encoder-decoder starts."""

from collections.abc import Sequence

from sonnx_q.errors import InputError
from sonnx_q.generation.config import Config
from sonnx_q.generation.context import Context
from sonnx_q.generation.text import Tokenizer

_WHISPER = ("<|startoftranscript|>", "<|translate|>", "<|transcribe|>", "<|notimestamps|>")
"""The languages lie between the first two."""


def default_prefix(config: Config, tokenizer: Tokenizer | None, context: Context) -> list[int]:
    """Where there is a choice, as of Whisper's language, the model is asked."""
    ids: list[int] = []
    for choices in _from_config(config) or _from_vocabulary(tokenizer) or _from_bos(config):
        if len(choices) == 1:
            ids.append(choices[0])
            continue
        context.rewind(0)
        logits = context.feed(ids)
        ids.append(max(choices or range(len(logits)), key=logits.__getitem__))
    return ids


def _from_config(config: Config) -> list[Sequence[int]]:
    if not (start := config.token_ids("decoder_start_token_id")[:1]):
        return []
    languages = list((config.get("lang_to_id") or {}).values())
    forced = [token for _, token in config.get("forced_decoder_ids") or ()]
    if languages and not forced:
        forced = [None, *filter(None, [(config.get("task_to_id") or {}).get("transcribe")])]
    last = config.token_ids("no_timestamps_token_id") + config.token_ids("forced_bos_token_id")
    forced += [token for token in last if token not in forced]
    return [start, *(languages if token is None else [token] for token in forced)]


def _from_vocabulary(tokenizer: Tokenizer | None) -> list[Sequence[int]]:
    """onnxruntime-genai's folders leave Whisper's prefix to the caller."""
    found = [token for text in _WHISPER if tokenizer and (token := tokenizer.special_token(text)) is not None]
    if len(found) < len(_WHISPER):
        return []
    start, translate, transcribe, no_times = found
    return [[start], range(start + 1, translate), [transcribe], [no_times]]


def _from_bos(config: Config) -> list[Sequence[int]]:
    if not (start := config.token_ids("bos_token_id")[:1]):
        raise InputError("no config gives the model's decoder_start_token_id, so `prefix` must")
    return [start]
