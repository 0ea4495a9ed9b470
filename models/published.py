"""Read a published checkpoint, from a folder or by its Hugging Face name. Needs the `models` extra."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from sonnx_q import InputError, UnsupportedError, layer


def file(model: str, name: str) -> Path:
    if Path(model).is_dir():
        return Path(model, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


def config(model: str) -> dict[str, Any]:
    return json.loads(file(model, "config.json").read_text())


def settings(model: str) -> list[Path]:
    """The configuration, the tokenizer and the chat template."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.jinja"]
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns))
    return [path for pattern in patterns for path in folder.glob(pattern)]


def weights(model: str) -> dict[str, NDArray[Any]]:
    from safetensors.numpy import load_file

    return load_file(file(model, "model.safetensors"))


def require(config: Mapping[str, Any], **expected: Any) -> None:
    """Refuse a variant of the architecture that is not written here."""
    for key, value in expected.items():
        if config.get(key, value) != value:
            raise UnsupportedError(f"the checkpoint has {key}={config[key]!r}; expected {value!r}")


def assign(net: layer.Layer, weights: Mapping[str, NDArray[Any]], renamed: Mapping[str, str]) -> None:
    """Set every state of `net`. `renamed` maps patterns in the published names to what `net` has there."""
    states = {}
    for name, values in weights.items():
        for pattern, replacement in renamed.items():
            name = re.sub(pattern, replacement, name)
        states[name] = values
    if missing := net.get_states().keys() - states.keys():
        raise InputError(f"the checkpoint has nothing for {min(missing)}")
    net.set_states(states)
