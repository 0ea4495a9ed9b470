"""A folder's chat template, which is a stranger's program and so runs in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.generation.config import read_json
from sonnx_q.generation.files import extra

Messages: TypeAlias = Sequence[Mapping[str, Any]]
_TRAINING_TAG = re.compile(r"({%[-+]?\s*)(end)?generation(?=\s*[-+]?%})")
"""Marks the assistant's words for a loss, and does nothing else."""


def special_tokens(folder: Path) -> dict[str, str]:
    """Such as bos_token and eos_token."""
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    found = {name: x.get("content") if isinstance(x, dict) else x for name, x in settings.items()}
    return {name: text for name, text in found.items() if name.endswith("_token") and isinstance(text, str)}


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        self._folder, source = folder, _TRAINING_TAG.sub(_as_if, _source(folder))
        jinja, sandbox = extra("jinja2"), extra("jinja2.sandbox")
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's escapes HTML
        environment.globals |= special_tokens(folder) | {"raise_exception": _refuse, "strftime_now": _now}
        try:
            self._template = environment.from_string(source)
        except jinja.TemplateSyntaxError as error:
            raise InvalidModelError(f"the chat template in {folder}, line {error.lineno}: {error}") from error

    def prompt(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        for message in messages:
            if not isinstance(message, Mapping) or "role" not in message:
                raise InputError(f"a message is {message!r}; expected a dict with 'role' and 'content'")
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**defaults, **variables, "messages": messages})
        except InputError:
            raise
        except Exception as error:  # a template can provoke any
            raise InputError(
                f"the chat template in {self._folder} fails on these messages: {error}"
            ) from error


def _source(folder: Path) -> str:
    if (path := folder / "chat_template.jinja").is_file():
        try:
            return path.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise InvalidModelError(f"cannot read {path}: {error}") from error
    settings = read_json(folder / "chat_template.json") | read_json(folder / "tokenizer_config.json")
    found = settings.get("chat_template")
    if isinstance(found, list):
        named = (each for each in found if isinstance(each, dict) and each.get("name") == "default")
        found = next(named, {}).get("template")
    if not isinstance(found, str):
        raise InputError(f"{folder} has no chat template, so the model takes plain text and no messages")
    return found


def _as_if(tag: re.Match[str]) -> str:
    return tag[1] + ("endif" if tag[2] else "if true")


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
