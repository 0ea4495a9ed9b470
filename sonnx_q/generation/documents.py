"""Text that tools take as data: strings, and .txt, .md and .jsonl files."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sonnx_q.errors import InputError
from sonnx_q.generation.chat import ChatTemplate
from sonnx_q.generation.text import Tokenizer
from sonnx_q.runtime.feed_files import FEED_SUFFIXES

TEXT_SUFFIXES = (".txt", ".md", ".jsonl")
_LIKE_A_PATH = re.compile(r"\S*(/\S*|\.[A-Za-z]{2,5})")


def text_files(paths: Sequence[Path]) -> list[Path]:
    """Of folders, those with a suffix of text, at any depth."""
    inside = ([*sorted(path.rglob("[!.]*"))] if path.is_dir() else [path] for path in paths)
    return [file for files in inside for file in files if file.suffix.lower() in TEXT_SUFFIXES]


def texts_in(data: Any) -> list[Path | str]:
    """The strings and text files of a string, a path or a list of them. Empty if `data` is anything else."""
    items = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return []
    found: list[Path | str] = []
    for item in items:
        if os.path.exists(item):
            has_feeds = any(path.suffix.lower() in FEED_SUFFIXES for path in Path(item).rglob("[!.]*"))
            if has_feeds or not (files := text_files([Path(item)])):  # beside feeds, a text is a note on them
                return []
            found += files
        elif isinstance(item, str) and not _LIKE_A_PATH.fullmatch(item):
            found.append(item)
        else:
            raise InputError(f"there is no file or folder {item}")
    return found


def documents(files: Sequence[Path | str], folder: Path) -> Iterator[list[int]]:
    """The tokens of each, by the folder's tokenizer. A string is a document itself."""
    tokenizer, template = Tokenizer(folder), None
    for file in files:
        if isinstance(file, str):
            yield tokenizer.encode(file, add_special_tokens=True)
            continue
        try:
            text = file.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{file} is not UTF-8: {error}") from error
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from error
        if file.suffix.lower() != ".jsonl":
            yield tokenizer.encode(text, add_special_tokens=True)
            continue
        for number, line in ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()):
            try:
                match json.loads(line):
                    case {"messages": [*messages]}:
                        template = template or ChatTemplate(folder)
                        chat = template.prompt(messages, {"add_generation_prompt": False})
                        yield tokenizer.encode(chat, add_special_tokens=False)
                    case {"text": str(document)}:
                        yield tokenizer.encode(document, add_special_tokens=True)
                    case _:
                        raise InputError('expected an object with "text" or "messages"')
            except ValueError as error:
                raise InputError(f"{file}, line {number}: {error}") from error
