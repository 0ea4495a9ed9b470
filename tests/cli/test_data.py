from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.tools_support import parsed

A, B = np.float32([5, 7]), np.float32([1, 2])


def outputs(shell, data, model="sub.onnx"):
    return [feed["outputs"]["y"] for feed in shell.json(f"run {model} {data}")["feeds"]]


def test_every_kind_of_file(shell):
    np.savez("named.npz", b=B, a=A)
    np.savez_compressed("ordered.npz", A, B)
    np.save("a.npy", A.astype(">f4"))
    np.save("b.npy", B)
    onnx.save_tensor(numpy_helper.from_array(A, "a"), "one.pb")
    Path("b.json").write_text("[1, 2]")
    Path("two.json").write_text('[{"a": [5, 7], "b": [1, 2]}, {"b": [1, 2], "a": [5, 7]}]')
    assert outputs(shell, "named.npz ordered.npz b.npy a.npy one.pb b.json two.json") == [[4, 5]] * 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(shell, encoding):
    Path("FEED.JSON").write_text('{\r\n\t"a": [5e0, 7.0],\r\n\t"b": [1, 2]\r\n}\r\n', encoding)
    assert outputs(shell, "FEED.JSON") == [[4, 5]]


def test_json_may_spell_infinity_as_run_does(shell):
    Path("feed.json").write_text('{"a": ["Infinity", 3], "b": [1, "NaN"]}')
    assert outputs(shell, "feed.json") == [["Infinity", "NaN"]]


def test_folders_of_onnx_test_data_in_counting_order(shell):
    for number in (10, 2):
        (folder := Path(f"data/test_data_set_{number}")).mkdir(parents=True)
        for name, x in {"input_0": A * number, "input_1": B, "output_0": A}.items():
            onnx.save_tensor(numpy_helper.from_array(x), folder / f"{name}.pb")
    for other in ("README.md", "._input_0.pb"):
        Path("data", other).write_text("not data")
    assert outputs(shell, "data") == [[9, 12], [49, 68]]


def test_a_folder_s_missing_input_is_not_taken_from_the_next(shell):
    for folder, names in {"0": "b", "1": "a"}.items():
        Path("data", folder).mkdir(parents=True)
        np.save(f"data/{folder}/{names}.npy", A)
    assert "'a' is missing" in shell.error("run sub.onnx data")


def test_a_sequence_from_a_pb_file(shell):
    onnx.save(parsed("g (seq(float[2]) x) => (float[4] y) { y = ConcatFromSequence<axis = 0>(x) }"), "s.onnx")
    Path("in.pb").write_bytes(numpy_helper.from_list([A, B], "x").SerializeToString())
    assert outputs(shell, "in.pb", "s.onnx") == [[5, 7, 1, 2]]


def test_a_stack_of_samples_is_cut_on_request(shell):
    onnx.save(parsed("g (float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }"), "neg.onnx")
    np.save("stack.npy", np.stack([A, B]))
    assert "--batch-size" in shell.error("run neg.onnx stack.npy")
    assert outputs(shell, "stack.npy --batch-size 1", "neg.onnx") == [[[-5, -7]], [[-1, -2]]]


def test_floats_are_rounded_with_one_warning(shell):
    np.savez("wide.npz", a=[0.1], b=[0.0])
    status, _, err = shell("run sub.onnx wide.npz wide.npz")
    assert (status, err) == (0, "warning: input 'a' is rounded from float64 to float32\n")
    np.savez("wide.npz", a=[1e300], b=[0.0])
    assert "overflow float32" in shell.error("run sub.onnx wide.npz")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.npy", b"", "is empty"),
        ("a.npy", b"1,2,3,4,5,6", "not an .npy file"),
        ("a.npz", b"1,2", "not an .npz file"),
        ("a.pb", b"\xff\xff", "not an ONNX tensor"),
        ("a.csv", b"1,2", "is not data"),
        ("c.json", b"[1]", "name the file after it: a, b"),
        ("a.json", b"[1]", "'b' is missing"),
        ("f.json", b'{"a": [1],\n "b": [1,]}', "line 2"),
        ("f.json", b'{"a": [1], "b": [1], "a": [2]}', "'a' is given twice"),
        ("f.json", b'{"a": [1], "B": [1]}', "no input 'B'"),
        ("f.json", b'{"a": [1, [2]], "b": [1]}', "'a' is not an array"),
        ("f.json", b'{"a": [1, null], "b": [1]}', "'a' holds null"),
        ("f.json", b'{"a": [1, "2.5"], "b": [1]}', "'a' holds \"2.5\""),
        ("f.json", b'{"a": [[1]], "b": [1]}', "has shape [1, 1]"),
        ("f.json", b'{"a": [1, 2], "b": [1, 2, 3]}', "Sub"),
        pytest.param("f.json", b'{"b": [1], "a": ' + b"[" * 600 + b"]" * 600 + b"}", "64 axes", id="axes"),
        pytest.param("f.json", b"[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_bad_data_names_its_file_and_cause(shell, name, content, cause):
    Path(name).write_bytes(content)
    message = shell.error(f"run sub.onnx {name}")
    assert name in message
    assert cause in message


def test_pickles_are_refused(shell):
    np.save("a.npy", np.array([{}], object))
    np.savez("a.npz", a=np.array([{}], object))
    assert "is not an .npy file" in shell.error("run sub.onnx a.npy")
    assert "is not an .npz file" in shell.error("run sub.onnx a.npz")
