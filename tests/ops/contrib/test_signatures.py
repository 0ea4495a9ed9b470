"""Every operator that only ONNX Runtime defines, held to the schema in the installed ONNX Runtime."""

import inspect
import re
import typing

import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.capi._pybind_state import get_all_operator_schema

import sonnx_q
from sonnx_q.ops.registry import OPERATORS
from tests.ops.cases import normal
from tests.support import model_of

READ_AGAINST = (1, 32)
VERSION = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
SCHEMAS = {(s.domain, s.name): s for s in sorted(get_all_operator_schema(), key=lambda s: s.since_version)}
KEYS = [key for key in SCHEMAS if key in OPERATORS and not onnx.defs.has(key[1], key[0])]
# The schema asks for an input that its own text calls optional, or that has an obvious default.
LENIENT = {"QGemm": {2, 5}, "QLinearConcat": {1}, "QLinearSoftmax": {4}, "QLinearWhere": {3, 6, 8}}

pytestmark = [
    pytest.mark.skipif(VERSION < READ_AGAINST, reason="an older ONNX Runtime lacks some of the schemas"),
    pytest.mark.parametrize("key", KEYS, ids="::".join),
]


def check_is_new_and_refused(key, message, input_count=1, **attributes):
    assert VERSION > READ_AGAINST, f"{key[1]} lacks a part of its schema: {message}"
    required = dict.fromkeys(OPERATORS[key].form.required, 1)
    node = helper.make_node(key[1], ["x"] * input_count, ["y"], domain=key[0], **required | attributes)
    with pytest.raises(sonnx_q.SonnxError, match=message):
        sonnx_q.prepare(model_of([node], {"x": normal(2)}))


def test_inputs(key):
    """Position by position: whether it is required, optional or variadic, and whether it can be left off."""
    op, theirs = OPERATORS[key], SCHEMAS[key].inputs
    parameters = list(inspect.signature(op.form.function).parameters.values())[op.expands :]
    ours = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.VAR_POSITIONAL)]
    assert len(ours) <= len(theirs)
    kinds = [p.option.name for p in theirs]
    for position, (parameter, kind) in enumerate(zip(ours, kinds, strict=False)):
        name = f"input {position}, {theirs[position].name}"
        assert (parameter.kind == parameter.VAR_POSITIONAL) == (kind == "Variadic"), name
        may_be_absent = type(None) in typing.get_args(parameter.annotation)
        assert may_be_absent == (kind == "Optional" or position in LENIENT.get(key[1], ())), name
        assert set(kinds[position:]) != {"Optional"} or parameter.default is None, name
    if len(ours) < len(theirs):
        assert set(kinds[len(ours) :]) == {"Optional"}
        check_is_new_and_refused(key, f"expected at most {len(ours)}", len(theirs))


def default_of(attribute):
    """Many defaults are only in the text."""
    proto = onnx.AttributeProto.FromString(attribute._default_value)
    if proto.type:
        value = helper.get_attribute_value(proto)
        return value.decode() if isinstance(value, bytes) else value
    found = re.search(r"[Dd]efault (?:value )?is (-?[\d.]*\d(?:e-?\d+)?)(?![\d/])", attribute.description)
    return found and float(found[1])


def test_attributes(key):
    form, theirs = OPERATORS[key].form, SCHEMAS[key].attributes
    assert inspect.getfullargspec(form.function).varkw is None
    assert form.required == {name for name, attribute in theirs.items() if attribute.required}
    assert form.defaults.keys() <= theirs.keys()
    for name in theirs.keys() - form.required:
        if name not in form.defaults:
            check_is_new_and_refused(key, f"unknown attribute {name}", **{name: 1})
        elif (default := default_of(theirs[name])) is not None:
            expected = pytest.approx(default, rel=1e-6, abs=0) if isinstance(default, float) else default
            assert form.defaults[name] == expected, name


def test_output_count(key):
    """An output that is asked for and not there is always refused."""
    returned, theirs = inspect.signature(OPERATORS[key].form.function).return_annotation, SCHEMAS[key].outputs
    parts = typing.get_args(returned) if typing.get_origin(returned) is tuple else [returned]
    assert ... not in parts, "annotate each output"
    assert len(parts) == len(theirs) or (VERSION > READ_AGAINST and len(parts) < len(theirs))
