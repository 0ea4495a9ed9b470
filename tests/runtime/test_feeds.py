import ml_dtypes
import numpy as np
import pytest

import sonnx_q
from sonnx_q import InputError
from tests.texts import parsed


def passed(declared, given):
    return sonnx_q.run_model(parsed(f"g({declared} x) => (y) {{ y = Identity(x) }}"), {"x": given})["y"]


@pytest.mark.parametrize(
    ("declared", "given", "expected"),
    [
        ("float[2]", np.array([0.5, np.nan]), np.float32([0.5, np.nan])),
        ("float[1, 2]", [[0.1, 2]], np.float32([[0.1, 2]])),
        ("float", 3, np.float32(3)),
        ("float[0, 2]", np.empty((0, 2)), np.empty((0, 2), np.float32)),
        ("int64[2]", np.int32([-1, 2]), np.int64([-1, 2])),
        ("int32[2]", np.array([1.0, -2.0]), np.int32([1, -2])),
        ("uint64[1]", [2**64 - 1], np.uint64([2**64 - 1])),
        ("bool[2]", np.int64([0, 1]), np.array([False, True])),
        ("bfloat16[1]", np.float32([1.5]), np.array([1.5], ml_dtypes.bfloat16)),
        ("int4[2]", [-8, 7], np.array([-8, 7], ml_dtypes.int4)),
        ("float[1]", np.array([1.5], ml_dtypes.float8_e4m3fn), np.float32([1.5])),
        ("float[2]", np.array([1, 2], ">f4"), np.float32([1, 2])),
        ("string[2]", ["a", "é"], np.array(["a", "é"], object)),
        ("string[1]", np.array([b"a"]), np.array(["a"], object)),
    ],
)
def test_converted_when_no_value_changes(declared, given, expected):
    np.testing.assert_array_equal(passed(declared, given), expected, strict=True)


@pytest.mark.parametrize(
    ("declared", "given"),
    [
        ("float[1]", np.array([0.1])),
        ("float[1]", np.int64([2**24 + 1])),
        ("double[1]", np.int64([2**53 + 1])),
        ("float[1]", [1e39]),
        ("int64[1]", [0.5]),
        ("int64[1]", np.array([np.nan])),
        ("int64[1]", np.uint64([2**63])),
        ("int64[1]", np.array([2.0**63])),
        ("uint8[1]", [-1]),
        ("int4[1]", [8]),
        ("bool[1]", [2]),
        ("float[1]", np.array([1j])),
        ("float[1]", ["1"]),
        ("string[1]", [1]),
        ("float[2, ?]", [[1], [2, 3]]),
        ("float[1]", None),
        ("float[n, 3]", np.zeros((2, 4), np.float32)),
        ("float[n, 3]", np.zeros(3, np.float32)),
        ("seq(float[1])", np.zeros(1, np.float32)),
    ],
)
def test_refused_by_name(declared, given):
    with pytest.raises(InputError, match="input 'x'"):
        passed(declared, given)


def test_views_and_read_only_arrays_are_read_and_never_shared():
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    for view in (x.T, x[::-1, ::2], np.broadcast_to(x[0], (5, 4))):
        y = passed("float[?, ?]", view)
        np.testing.assert_array_equal(y, view)
        assert y.flags.writeable
        assert not np.shares_memory(y, x)


def test_items_of_a_sequence_are_converted():
    assert [item.dtype for item in passed("seq(float[?])", [[1, 2], np.zeros(1)])] == [np.float32] * 2


@pytest.mark.parametrize(
    ("inputs", "message"),
    [({"a": 1}, "'b' is missing"), ({"a": 1, "B": 2}, "no input 'B'; expected a, b"), ([1], "got 1 inputs")],
)
def test_missing_and_misspelt_inputs_leave_the_rep_working(inputs, message):
    rep = sonnx_q.prepare(parsed("g(float a, float b) => (y) { y = Sub(a, b) }"))
    with pytest.raises(InputError, match=message):
        rep.run(inputs)
    assert rep.run({"b": 1, "a": 3})["y"] == 2


def test_bytes_in_an_array_of_objects_are_decoded():
    rep = sonnx_q.prepare(parsed("g (string[1] x) => (string[1] y) { y = StringConcat(x, x) }"))
    assert rep.run({"x": np.array(["é".encode()], object)})[0].tolist() == ["éé"]
    with pytest.raises(InputError, match="strings"):
        rep.run({"x": np.array([1], object)})
