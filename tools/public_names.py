"""The public names and their docstrings, for the reference and for its tests.

They are read from the imported package, since factories make many that no parser of the source would find.
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cache, cached_property
from types import ModuleType
from typing import Any, NamedTuple

import sonnx_q
from sonnx_q import autograd, generation, ort, pack, sonnx
from sonnx_q.graph.signature import Metadata, ValueInfo
from sonnx_q.runtime.profile import Profile, StepProfile
from sonnx_q.sonnx.nodes import NodeOperator
from sonnx_q.sonnx.rep import Outputs, Rep
from sonnx_q.sonnx.singa_rep import Declaration

_UNLISTED: dict[ModuleType, list[type]] = {
    sonnx_q: [Rep, Outputs, ValueInfo, Metadata, Profile, StepProfile],
    sonnx: [Declaration, NodeOperator],
}
"""The classes that users get back, and that no `__all__` names."""
_NEVER_MADE_BY_HAND = {Rep, Outputs, Profile, NodeOperator, pack.CudaArray, ort.OrtValue}
_NEVER_MADE_BY_HAND |= {generation.Context, generation.Generation}
_PLUMBING = re.compile(
    r"__(init.*|new|repr|str|reduce|[gs]etstate|setattr|dlpack.*|annotate.*)__|_[^_].*|function"
)
_HEADING = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n", re.MULTILINE)


class Entry(NamedTuple):
    """A module, or a name in a module or a class."""

    path: str
    value: Any
    owner: Any = None

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def definition(self) -> Any:
        """What all the names of one thing have in common."""
        return _unwrapped(self.value)

    @property
    def is_property(self) -> bool:
        return isinstance(self.value, property | cached_property)

    @property
    def sections(self) -> dict[str, str]:
        return sections_of(self.definition)

    @property
    def signature(self) -> inspect.Signature | None:
        """As a user calls it, or None if they do not."""
        value = self.value
        if self.is_property or inspect.ismodule(value):
            return None
        if inspect.isclass(value):
            return _constructor(value)
        if self.owner is None:
            return inspect.signature(value)
        bound = getattr(self.owner, self.name)
        return inspect.signature(bound.__get__(self) if inspect.isfunction(value) else bound)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, property):
        return value.fget
    return value.func if isinstance(value, cached_property) else getattr(value, "__func__", value)


def _constructor(kind: Any) -> inspect.Signature | None:
    if kind in _NEVER_MADE_BY_HAND:
        return None
    if issubclass(kind, autograd.Operator) and kind is not autograd.Operator:
        parameters = inspect.signature(kind.function).parameters
        plain = inspect.Parameter.POSITIONAL_OR_KEYWORD
        settings = [parameters[name].replace(kind=plain) for name in kind.settings]
        return inspect.Signature(settings)
    if inspect.isfunction(kind.__init__) and not issubclass(kind, int):
        return inspect.signature(kind.__init__.__get__(kind))
    return inspect.signature(kind) if hasattr(kind, "_fields") else None


def sections_of(value: Any) -> dict[str, str]:
    """The parts of its own docstring by their headings. That of the first is empty."""
    first, *rest = _HEADING.split(inspect.cleandoc(value.__doc__ or "") + "\n")
    return {"": first.strip()} | {
        heading: textwrap.dedent(text).rstrip() for heading, text in zip(rest[::2], rest[1::2], strict=True)
    }


def items_of(section: str) -> dict[str, str]:
    """The `name: meaning` lines of a section."""
    found = re.findall(r"^(\S+): (.*(?:\n .*)*)", section, re.MULTILINE)
    return {name: " ".join(meaning.split()) for name, meaning in found}


def is_ours(value: Any) -> bool:
    """Whether it is a function or a class that sonnx_q defines."""
    value = _unwrapped(value)
    return (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__.startswith("sonnx_q")


def modules(package: ModuleType = sonnx_q) -> Iterator[Entry]:
    yield Entry(package.__name__, package)
    for name in package.__all__:
        if inspect.ismodule(inner := getattr(package, name)):
            yield from modules(inner)


def names_in(module: ModuleType) -> list[Entry]:
    """Its functions and classes. The module's own docstring describes any other value."""
    values = {name: getattr(module, name) for name in module.__all__}
    values |= {kind.__name__: kind for kind in _UNLISTED.get(module, ())}
    return [Entry(f"{module.__name__}.{name}", value) for name, value in values.items() if is_ours(value)]


@cache
def public_classes() -> set[type]:
    return {x.value for module in modules() for x in names_in(module.value) if inspect.isclass(x.value)}


def members_of(entry: Entry) -> list[Entry]:
    """A class's methods, properties and operators, but for those that a public base class describes."""
    if not inspect.isclass(kind := entry.value):
        return []
    described = [base for base in kind.__mro__[1:] if base in public_classes()]
    found: dict[str, Any] = {}
    for base in kind.__mro__:
        if not any(issubclass(public, base) for public in described):
            found |= {name: value for name, value in vars(base).items() if name not in found}
    return [
        Entry(f"{entry.path}.{name}", value, kind)
        for name, value in found.items()
        if is_ours(value) and not _PLUMBING.fullmatch(name) and not _is_generated(value)
        if _unwrapped(value).__doc__ or not any(hasattr(base, name) for base in described)
    ]


def _is_generated(method: Any) -> bool:
    """As a dataclass's comparisons are."""
    return _unwrapped(method).__code__.co_filename.startswith("<")


def entries() -> Iterator[Entry]:
    for module in modules():
        yield module
        for entry in names_in(module.value):
            yield entry
            yield from members_of(entry)
