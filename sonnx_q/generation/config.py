"""What the JSON files beside a language model say, in onnxruntime-genai's words or in Transformers'."""

import json
from pathlib import Path
from typing import Any

from sonnx_q.errors import InvalidModelError


def read_json(path: Path) -> dict[str, Any]:
    """A file that is not there says nothing."""
    if not path.is_file():
        return {}
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InvalidModelError(f"cannot read {path}: {error}") from error
    if not isinstance(found, dict):
        raise InvalidModelError(f"{path} holds a {type(found).__name__}; expected a JSON object")
    return found


class Config:
    """All the files' settings as one table. Of two files, the one about generation has the last word."""

    def __init__(self, folder: Path | None) -> None:
        genai, generation, model = (
            {} if folder is None else read_json(folder / f"{name}.json")
            for name in ("genai_config", "generation_config", "config")
        )
        self.genai = _section(genai, "model")
        self._sections = [
            *(_section(genai, "search"), generation),
            *(_section(self.genai, "decoder"), self.genai),
            *(_section(model, "text_config"), model),
        ]

    def all(self, *names: str) -> list[Any]:
        return [each[name] for name in names for each in self._sections if each.get(name) is not None]

    def get(self, *names: str) -> Any:
        return next(iter(self.all(*names)), None)

    def size(self, *names: str) -> int | None:
        found = self.get(*names)
        if found is not None and type(found) is not int:
            raise InvalidModelError(f"the model's {' or '.join(names)} is {found!r}; expected an integer")
        return found if found and found > 0 else None

    def token_ids(self, name: str) -> list[int]:
        """From every file that gives one or a list of them."""
        ids = [token for found in self.all(name) for token in (found if isinstance(found, list) else [found])]
        if not all(type(token) is int for token in ids):
            raise InvalidModelError(f"the model's {name} is {self.get(name)!r}; expected token ids")
        return list(dict.fromkeys(token for token in ids if token >= 0))

    def genai_file(self, part: str) -> str | None:
        return _section(self.genai, part).get("filename")

    @property
    def context_length(self) -> int | None:
        return self.size("context_length", "max_target_positions", "max_position_embeddings", "n_positions")

    @property
    def kv_heads(self) -> int | None:
        return self.size("num_key_value_heads", "num_attention_heads", "n_head", "num_heads")

    @property
    def head_size(self) -> int | None:
        width = self.size("hidden_size", "n_embd", "d_model")
        heads = self.size("num_attention_heads", "n_head", "num_heads", "decoder_attention_heads")
        return self.size("head_size", "head_dim", "d_kv") or (width // heads if width and heads else None)


def _section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    found = settings.get(name) or {}
    if not isinstance(found, dict):
        raise InvalidModelError(f"the model's setting {name!r} is {found!r}; expected a JSON object")
    return found
