"""Every public name is in the reference, with its arguments and an example that works."""

import builtins
import inspect
import re
import subprocess
import sys
import typing

import sonnx_q
from sonnx_q.ort import errors
from tests.docs.pages import DOCS
from tools.public_names import (
    Entry,
    entries,
    is_ours,
    items_of,
    modules,
    names_in,
    public_classes,
    sections_of,
)

ENTRIES = list(entries())


def listed(sections):
    items = items_of(sections.get("Args", "")) | items_of(sections.get("Attributes", ""))
    return {name.lstrip("*") for name in items}


def unmentioned(entry):
    """An argument is listed, or stands in backticks. A constructor's may be listed by a public base class."""
    prose = " ".join(text for heading, text in entry.sections.items() if heading != "Example")
    known = listed(entry.sections) | set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", prose))))
    known.add("self")
    for base in public_classes().intersection(getattr(entry.value, "__mro__", ())):
        known |= listed(sections_of(base))
    return [name for name in (entry.signature.parameters if entry.signature else ()) if name not in known]


def test_the_walk_reaches_each_kind_of_name():
    assert {entry.path.removeprefix("sonnx_q.") for entry in ENTRIES} >= {
        "Rep.run",
        "autocast.precisionconverter.PrecisionConverter.convert",
        "autograd.Reshape",
        "autograd._and",
        "generation.Generation.text",
        "quantization.qdq_utils.qdq_to_dq",
        "sonnx.SingaRep.layers",
        "sonnx.prepare",
        "tensor.Tensor.__radd__",
        "tensor.Tensor.stores_grad",
    }


def test_every_name_has_a_docstring():
    # Without one, a dataclass or a named tuple has its signature there.
    assert [x.path for x in ENTRIES if not x.sections[""] or x.sections[""].startswith(f"{x.name}(")] == []


def test_every_other_value_is_described_by_its_module():
    for module in modules():
        values = {name: getattr(module.value, name) for name in module.value.__all__}
        others = {name for name, x in values.items() if not is_ours(x) and not inspect.ismodule(x)}
        assert listed(module.sections) == others


def test_every_argument_is_mentioned():
    assert {x.path: unmentioned(x) for x in ENTRIES if unmentioned(x)} == {}


def test_an_argument_in_plain_words_or_in_the_example_does_not_count():
    def shift(x, by, axis, a):
        """A shift of `x + 1`.

        Args:
            by: How far along the axis.

        Example:
            >>> shift(m, 1, axis=0, a=2)  # `axis`
        """

    assert unmentioned(Entry("shift", shift)) == ["axis", "a"]


def test_listed_arguments_and_errors_exist():
    for entry in ENTRIES:
        for name in items_of(entry.sections.get("Args", "")):
            assert name.lstrip("*") in entry.signature.parameters, entry.path
        for name in items_of(entry.sections.get("Raises", "")):
            assert any(hasattr(home, name) for home in (sonnx_q, errors, builtins)), entry.path


def test_every_function_and_class_has_an_example():
    outer = [x for x in ENTRIES if x.owner is None and not inspect.ismodule(x.value)]
    assert [x.path for x in outer if not x.sections.get("Example", "").startswith(">>> ")] == []
    assert [x.name for x in ENTRIES if "doctest:" in x.sections.get("Example", "")] == ["CudaArray"]


def test_every_class_that_is_returned_is_described():
    def classes_in(hint):
        return [hint, *(kind for inner in typing.get_args(hint) for kind in classes_in(inner))]

    for entry in ENTRIES:
        if inspect.isfunction(entry.definition):
            for kind in classes_in(entry.definition.__annotations__.get("return")):
                assert not (inspect.isclass(kind) and is_ours(kind)) or kind in public_classes(), entry.path


def test_every_module_has_a_page():
    pages = "".join(page.read_text() for page in (DOCS / "reference").glob("*.md"))
    shown = re.findall(r"^::: (\S+)", pages, re.MULTILINE)
    assert sorted(shown) == sorted(x.path for x in modules() if names_in(x.value))


def test_the_examples_give_what_they_show():
    command = [sys.executable, "-m", "tests.docs.examples"]
    done = subprocess.run(command, cwd=DOCS.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout.split()[0]) > sum(x.owner is None for x in ENTRIES)
