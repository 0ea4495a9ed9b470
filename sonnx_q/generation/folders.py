"""Write a language model's folder anew, with other model files."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sonnx_q.errors import InputError
from sonnx_q.generation.config import Config
from sonnx_q.generation.files import Files
from sonnx_q.graph.files import check_destination, draft_beside, writing
from sonnx_q.graph.model_files import save

_SETTINGS = (".json", ".jinja", ".txt", ".model", ".spm", ".tiktoken")


def check_new_folder(output: Path) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"cannot write {output}: it exists, and is no empty folder")
    if not output.absolute().parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    check_destination(draft_beside(output.absolute()), ".part", ())


@contextmanager
def folder_like(files: Files, output: Path) -> Iterator[Path]:
    """A hidden folder with the settings and the tokenizer, which becomes `output` once it is whole.

    The model's files that the caller does not write are copied.
    """
    draft, config = draft_beside(output.absolute()), Config(files.folder)
    parts = (config.genai_file(part) for part, section in config.genai.items() if isinstance(section, dict))
    listed = {path.relative_to(files.folder).as_posix() for path in files.folder.rglob("*.onnx")}
    names = {*files.names, *listed.intersection(parts)}
    try:
        with writing(output):
            for name in names:
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
            for path in files.folder.iterdir():
                if path.is_file() and path.suffix in _SETTINGS:
                    shutil.copyfile(path, draft / path.name)
        yield draft
        for name in names:
            if not (draft / name).exists():
                save(files.folder / name, draft / name)
        with writing(output):
            draft.replace(output.absolute())
    finally:
        shutil.rmtree(draft, ignore_errors=True)
