"""Which files make up a language model, in a folder or on the hub."""

import importlib
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import NamedTuple

from sonnx_q.errors import InputError, InvalidModelError, UnsupportedError
from sonnx_q.generation.config import Config
from sonnx_q.graph.source import Source

_DECODERS = ("decoder_model_merged", "decoder_with_past_model", "decoder_model", "model")
"""As optimum and transformers.js name them, the best first. A variant has a suffix, such as `_q4`."""
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.-]*)*)/?")


class Files(NamedTuple):
    """Names within `folder`, which also holds the configuration and the tokenizer."""

    folder: Path
    decoder: str
    first_decoder: str | None = None
    """For the first tokens, if `decoder` needs a past that is not empty."""
    encoder: str | None = None
    embedding: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.decoder, self.first_decoder, self.encoder, self.embedding) if name]


def extra(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(f"this needs {module}; install sonnx_q with its extra [text]") from error


def find_files(source: str | os.PathLike[str], file: str | None) -> Files:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a folder, a hub name or an .onnx file, not {type(source).__name__}")
    path = Path(source).expanduser()
    if path.is_dir():
        return _chosen(path.absolute(), _listed(path), file)
    if path.exists():
        if file is not None:
            raise InputError(f"{path} is a file already, so the file {file!r} cannot be chosen")
        parent = Path(os.path.abspath(path)).parent
        is_nested = parent.name == "onnx" and not any(parent.glob("*config.json"))
        folder, name = (parent.parent, f"onnx/{path.name}") if is_nested else (parent, path.name)
        return _chosen(folder, {*_listed(folder), name}, name)
    on_hub = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if on_hub is None or path.suffix == ".onnx" or Path(path.parts[0]).is_dir():
        raise InputError(f"there is no file or folder {path}")
    return _downloaded(on_hub[1], on_hub[2].lstrip("/"), file)


def _listed(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.glob("*.onnx")} | {
        path.relative_to(folder).as_posix() for path in folder.glob("*/*.onnx")
    }


def _chosen(folder: Path, names: Collection[str], file: str | None, label: str = "") -> Files:
    config = Config(folder)
    if not names:
        raise InputError(f"{label or folder} holds no .onnx file; export the model to ONNX first")
    wanted = file or config.genai_file("decoder")
    if wanted is not None:
        candidates = [wanted, f"onnx/{wanted}"]
    else:
        candidates = [f"{place}{stem}.onnx" for stem in _DECODERS for place in ("", "onnx/")]
        candidates += names if len(names) == 1 else []
    if (decoder := next((name for name in candidates if name in names), None)) is None:
        problem = f"has no {wanted}" if wanted else "has no decoder of a usual name"
        raise InputError(
            f"{label or folder} {problem}; it holds {', '.join(sorted(names))}, so choose a `file`"
        )
    if decoder == config.genai_file("decoder"):
        encoder, embedding = (config.genai_file(part) for part in ("encoder", "embedding"))
        if missing := {encoder, embedding} - {None, *names}:
            raise InvalidModelError(f"{folder} has no {missing.pop()}, which its genai_config.json names")
        return Files(folder, decoder, None, encoder, embedding)

    path = PurePosixPath(decoder)
    stem = next((stem for stem in _DECODERS if path.name.startswith(stem)), None)

    def beside(other: str, *suffixes: str) -> str | None:
        own = [path.name.removeprefix(stem)] if stem else []
        siblings = (str(path.with_name(other + suffix)) for suffix in (*own, *suffixes))
        return next((name for name in siblings if name in names), None)

    pair = beside("decoder_with_past_model"), beside("decoder_model")
    later, first = pair if all(pair) and decoder in pair else (decoder, None)
    return Files(folder, str(later), first, beside("encoder_model", ".onnx"), beside("embed_tokens", ".onnx"))


def _downloaded(repository: str, subfolder: str, file: str | None) -> Files:
    """Of the many variants that a repository may hold, only the chosen one is fetched."""
    hub, prefix = extra("huggingface_hub"), f"{subfolder}/" if subfolder else ""
    try:
        root = Path(hub.snapshot_download(repository, allow_patterns=[f"{prefix}*.json", f"{prefix}*.jinja"]))
        try:
            remote = hub.list_repo_files(repository, revision=root.name)
        except Exception:  # offline, the cache may have all that is needed
            return _chosen(root / subfolder, _listed(root / subfolder), file)
        inside = [name.removeprefix(prefix) for name in remote if name.startswith(prefix)]
        models = {name for name in inside if name.endswith(".onnx")}
        files = _chosen(root / subfolder, models, file, label=f"{repository}/{subfolder}".rstrip("/"))
        for name in files.names:
            path = hub.hf_hub_download(repository, prefix + name, revision=root.name)
            for location in Source(path).external_locations():
                if (data := str(PurePosixPath(name).parent / location)) in inside:
                    hub.hf_hub_download(repository, prefix + data, revision=root.name)
    except OSError as error:
        raise InputError(f"{repository} is no folder here, and cannot be downloaded: {error}") from error
    return files
