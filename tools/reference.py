"""The reference as Markdown. A line `::: MODULE [NAME ...]` stands for the module, with those names first."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sonnx_q.formats.dtypes import Array, DType
from tools.public_names import Entry, items_of, members_of, names_in, public_classes

_DIRECTIVE = re.compile(r"^::: (\S+)(.*)$", re.MULTILINE)
_COLUMNS = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Raises"}
_WIDTH = 90


def _in_order(module: str, first: str) -> list[Entry]:
    """After the first ones come the functions, and then the classes."""
    found = {x.name: x for x in names_in(importlib.import_module(module))}
    leading = [found.pop(name) for name in first.split()]
    return leading + sorted(
        found.values(), key=lambda x: (inspect.isclass(x.value), x.name.lower().strip("_"))
    )


def _is_brief(member: Entry) -> bool:
    """Whether it gets a row in a table, and no heading."""
    return member.is_property or member.name.startswith("__")


def _short(text: str) -> str:
    """Types as a program would write them."""
    text = text.replace(str(Array), "np.ndarray").replace(str(DType), "np.dtype")
    text = re.sub(r"Union\[[^=]*_Supports[^=]*\]", "DTypeLike", text)
    return re.sub(r"\b(sonnx_q|typing|collections|concurrent)(\.\w+)*\.|(?<=onnx\.)\w+pb2\.|~", "", text)


def _annotation(hint: Any) -> str:
    return _short(hint if isinstance(hint, str) else inspect.formatannotation(hint))


def _parameters(signature: inspect.Signature) -> Iterator[str]:
    is_starred = False
    for x in signature.parameters.values():
        if x.kind == x.KEYWORD_ONLY and not is_starred:
            yield "*"
        is_starred = x.kind in (x.VAR_POSITIONAL, x.KEYWORD_ONLY)
        text = str(x.replace(annotation=x.empty))
        name, _, default = text.partition("=")
        is_typed = x.annotation not in (x.empty, Any, "Any")
        yield f"{name}: {_annotation(x.annotation)}{default and ' = '}{default}" if is_typed else text


def _call(entry: Entry, signature: inspect.Signature) -> str:
    name = entry.name if entry.owner else entry.path.replace("sonnx_q.quantization.", "")
    name = name.removeprefix("sonnx_q.") if name.count(".") > 1 else name
    parts, returned = list(_parameters(signature)), signature.return_annotation
    end = ")" if returned in (signature.empty, None, "None", Any) else f") -> {_annotation(returned)}"
    line = f"{name}({', '.join(parts)}{end}"
    return line if len(line) <= _WIDTH else f"{name}(\n" + "".join(f"    {x},\n" for x in parts) + end


class Reference:
    """What has several names is described under the one nearest to its source, and linked from the rest."""

    def __init__(self, folder: Path) -> None:
        self._links: dict[str, str] = {}
        names: dict[Any, list[Entry]] = {}
        for page in sorted(folder.glob("*.md")):
            for module, first in _DIRECTIVE.findall(page.read_text()):
                for entry in _in_order(module, first):
                    self._links[entry.path] = f"{page.name}#{entry.path}"
                    names.setdefault(self._key(entry), []).append(entry)
        self._homes = {key: min(found, key=self._distance) for key, found in names.items()}
        for key, found in names.items():
            link = self._links[self._homes[key].path]
            for x in (member for entry in found for member in members_of(entry)):
                self._links[x.path] = link if _is_brief(x) else f"{link}.{x.name}"

    @staticmethod
    def _key(entry: Entry) -> Any:
        return entry.definition, entry.owner

    @staticmethod
    def _distance(entry: Entry) -> tuple[bool, bool, bool]:
        module, source = entry.path.rpartition(".")[0], entry.definition
        home = source.__module__.replace("functional", "autograd")
        return module != "sonnx_q", not home.startswith(module), source.__name__ != entry.name

    def filled(self, markdown: str) -> str:
        return _DIRECTIVE.sub(lambda found: "\n\n".join(self._module(*found.groups())), markdown)

    def _module(self, name: str, first: str) -> Iterator[str]:
        yield from self._docstring(Entry(name, importlib.import_module(name)))
        yield "The examples use [a few shared names and files](index.md#the-examples)."
        for entry in _in_order(name, first):
            yield from self._entry(entry)

    def _entry(self, entry: Entry) -> Iterator[str]:
        title = entry.name.replace("_", r"\_")
        yield f"{'###' if entry.owner else '##'} {title} {{#{entry.path} .entry}}"
        if (home := self._homes.get(self._key(entry), entry)).path != entry.path:
            yield f"Another name for {self._link(home.path)}."
            return
        if (signature := entry.signature) is not None:
            yield f"```python\n{_call(entry, signature)}\n```"
        bases = [base for base in getattr(entry.value, "__mro__", ())[1:] if base in public_classes()]
        if bases:
            yield f"Derived from {self._link(self._homes[bases[0], None].path)}."
        yield from self._docstring(entry)
        members = members_of(entry)
        brief = [x for x in members if _is_brief(x)]
        for column, rows in (
            ("Property", [x for x in brief if x.is_property]),
            ("Operator", [x for x in brief if not x.is_property]),
        ):
            if rows:
                yield self._table(column, {x.name: " ".join(x.sections[""].split()) for x in rows}, entry)
        for member in members:
            if not _is_brief(member):
                yield from self._entry(member)

    def _link(self, path: str) -> str:
        return f"[`{path.removeprefix('sonnx_q.')}`]({self._links[path]})"

    def _docstring(self, entry: Entry) -> Iterator[str]:
        for heading, text in entry.sections.items():
            if heading in _COLUMNS:
                yield self._table(_COLUMNS[heading], items_of(text), entry)
            elif heading == "Example":
                yield f"```pycon\n{text}\n```"
            else:
                yield f"**{heading}:** " * bool(heading) + self._linked(text, entry)

    def _table(self, column: str, rows: dict[str, str], entry: Entry) -> str:
        lines = [f"| {column} | {'When' if column == 'Raises' else 'Meaning'} |", "|---|---|"]
        for name, meaning in rows.items():
            first = self._linked(f"`{name}`", entry) if column == "Raises" else f"`{name}`"
            lines.append(f"| {first} | {self._linked(meaning, entry)} |")
        return "\n".join(lines)

    def _linked(self, text: str, entry: Entry) -> str:
        """A name in backticks leads to the nearest entry of that name, and docs/*.md to that page."""
        parts = entry.path.split(".")
        scopes = [".".join(parts[:length]) + "." for length in range(len(parts), 0, -1)]
        arguments = entry.signature.parameters if entry.signature else ()

        def linked(found: re.Match[str]) -> str:
            paths = (scope + found[1] for scope in [*scopes, ""] if found[1] not in arguments)
            path = next((path for path in paths if path in self._links and path != entry.path), None)
            return found[0] if path is None else f"[{found[0]}]({self._links[path]})"

        return re.sub(r"docs/([\w-]+\.md)", r"[\1](../\1)", re.sub(r"`([^`]+)`", linked, text))
