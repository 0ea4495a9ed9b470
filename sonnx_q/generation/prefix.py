"""The tokens with which the decoder of an encoder-decoder starts."""

from sonnx_q.errors import InputError
from sonnx_q.generation.config import Config
from sonnx_q.generation.context import Context


def default_prefix(config: Config, context: Context) -> list[int]:
    """Whisper's names the language, which the model is asked for, the task, and that no times are wanted."""
    start = config.token_ids("decoder_start_token_id") or config.token_ids("bos_token_id")
    if not start:
        raise InputError("no config gives the model's decoder_start_token_id, so `prefix` must")
    ids, languages = start[:1], list((config.get("lang_to_id") or {}).values())
    forced = [token for _, token in config.get("forced_decoder_ids") or ()]
    if languages and not forced:
        forced = [None, *filter(None, [(config.get("task_to_id") or {}).get("transcribe")])]
    for token in forced:
        if token is None:
            context.rewind(0)
            logits = context.feed(ids)
            token = max(languages or range(len(logits)), key=logits.__getitem__)
        ids.append(token)
    last = config.token_ids("no_timestamps_token_id") + config.token_ids("forced_bos_token_id")
    return ids + [token for token in last if token not in ids[1:]]
