import os
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import sonnx_q
from sonnx_q import InvalidModelError
from sonnx_q.graph.nodes import constant_of
from sonnx_q.graph.save import to_proto
from sonnx_q.graph.source import Source
from tests.support import model_of, needs_onnx_1_24
from tests.texts import parsed

W = np.arange(2048, dtype=np.float32)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 8192\n"


def adder(weight=W):
    return model_of([helper.make_node("Add", ["x", "w"], ["y"])], {"x": weight}, weights={"w": weight})


def point_outside(tensor, **where):
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in where.items():
        tensor.external_data.add(key=key, value=str(value))


def saved_with_external_data(folder, **where):
    model = adder()
    point_outside(model.graph.initializer[0], **where)
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (adder().SerializeToString()[:-100], "truncated"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (onnx.ModelProto(ir_version=9).SerializeToString(), "no graph"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InvalidModelError, match=rf"m\.onnx.*{message}"):
        sonnx_q.prepare(tmp_path / "m.onnx")


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(InvalidModelError, match="No such file"):
        sonnx_q.prepare(tmp_path / "m.onnx")
    with pytest.raises(InvalidModelError, match="not a file"):
        sonnx_q.prepare(tmp_path)


@pytest.mark.parametrize("size", [4, 2048, 100_000])
@pytest.mark.parametrize("field", ["raw_data", "float_data", "neither"])
@pytest.mark.parametrize("from_file", [False, True])
def test_tensor_data_shorter_than_its_shape(tmp_path, size, field, from_file):
    model = adder(np.zeros(size, np.float32))
    [tensor] = model.graph.initializer
    tensor.ClearField("raw_data")
    if field == "raw_data":
        tensor.raw_data = bytes(4 * size - 4)
    elif field == "float_data":
        tensor.float_data.extend([0] * (size - 1))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(InvalidModelError, match=r"tensor 'w' .* needs"):
        sonnx_q.run_model(tmp_path / "m.onnx" if from_file else model, [np.zeros(size, np.float32)])


@pytest.mark.parametrize(
    "dtype",
    [
        ml_dtypes.int4,
        ml_dtypes.uint2,
        pytest.param(ml_dtypes.float6_e2m3fn, marks=needs_onnx_1_24),
        np.complex64,
        bool,
    ],
)
@pytest.mark.parametrize("raw", [False, True])
def test_every_way_to_store_a_tensor(dtype, raw):
    values = np.array([1, 0, 1, 1, 0]).astype(dtype)
    model = model_of([], {}, ["w"], {"w": values})
    if not raw:
        code = helper.np_dtype_to_tensor_dtype(values.dtype)
        model.graph.initializer[0].CopyFrom(helper.make_tensor("w", code, [5], values))
    np.testing.assert_array_equal(sonnx_q.run_model(model, [])[0], values, strict=True)


def test_external_data_in_initializers_subgraphs_and_attributes(tmp_path):
    model = parsed("""g(bool c) => (float[2] y) <float[2] a = {0, 0}> {
        y = If(c) <then_branch = t() => (float[2] p) <float[2] b = {0, 0}> {
            k = Constant<value = float[2] {0, 0}>()
            p = Sum(a, b, k)
        }, else_branch = e() => (float[2] q) { q = Neg(a) }>
    }""")
    branch = model.graph.node[0].attribute[0].g
    for i, tensor in enumerate(
        [model.graph.initializer[0], branch.initializer[0], branch.node[0].attribute[0].t]
    ):
        tensor.ClearField("float_data")
        point_outside(tensor, location="data/w.bin", offset=1 + 8 * i)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/w.bin").write_bytes(b"?" + np.float32([1, 2, 10, 20, 100, 200]).tobytes())
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    rep = pickle.loads(pickle.dumps(sonnx_q.prepare(tmp_path / "m.onnx")))
    assert rep.run([True])["y"].tolist() == [111, 222]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("../w.bin", "outside the model's folder"),
        ("{parent}/w.bin", "outside the model's folder"),
        ("link.bin", "outside the model's folder"),
        ("none.bin", "there is no file"),
        ("short.bin", "needs 8192 bytes"),
        ("lfs.bin", "Git LFS pointer"),
    ],
)
def test_bad_external_data(tmp_path, location, message):
    path = saved_with_external_data(tmp_path / "model", location=location.format(parent=tmp_path))
    (tmp_path / "w.bin").write_bytes(W.tobytes())
    path.with_name("link.bin").symlink_to(tmp_path / "w.bin")
    path.with_name("short.bin").write_bytes(W[1:].tobytes())
    path.with_name("lfs.bin").write_bytes(LFS_POINTER)
    with pytest.raises(InvalidModelError, match=f"tensor 'w'.*{message}"):
        sonnx_q.prepare(path)


def test_a_folder_of_links_as_model_hubs_keep(tmp_path):
    blob = saved_with_external_data(tmp_path / "blobs", location="w.bin")
    blob.with_name("0123").write_bytes(W.tobytes())
    (tmp_path / "m.onnx").symlink_to(blob)
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/m.onnx").symlink_to(blob)
    (tmp_path / "snapshot/w.bin").symlink_to(blob.with_name("0123"))
    np.testing.assert_array_equal(sonnx_q.run_model(tmp_path / "snapshot/m.onnx", [W])[0], 2 * W)


@pytest.mark.parametrize("model_is_shared", [False, True])
@pytest.mark.parametrize(
    ("data", "loads"),
    [("blobs/cd/cdef", True), ("models--a--b/blobs/cdef", True), ("token", False), ("blobs/token", False)],
)
def test_a_hub_cache_whose_repositories_share_blobs(tmp_path, model_is_shared, data, loads):
    snapshot, blobs = tmp_path / "models--a--b/snapshots/0/onnx", tmp_path / "models--a--b/blobs"
    for folder in (snapshot, blobs, tmp_path / "blobs/ab", tmp_path / "blobs/cd"):
        folder.mkdir(parents=True)
    model = saved_with_external_data(tmp_path / "blobs/ab" if model_is_shared else blobs, location="w.bin")
    (tmp_path / data).write_bytes(W.tobytes())
    for name, target in {"m.onnx": model, "w.bin": tmp_path / data}.items():
        (blobs / f"etag-{name}").symlink_to(target)
        (snapshot / name).symlink_to(f"../../../blobs/etag-{name}")
    if loads:
        np.testing.assert_array_equal(sonnx_q.run_model(snapshot / "m.onnx", [W])[0], 2 * W)
    else:
        with pytest.raises(InvalidModelError, match="outside the model's folder"):
            sonnx_q.prepare(snapshot / "m.onnx")


def test_a_proto_has_no_folder_for_external_data(tmp_path):
    model = onnx.load(saved_with_external_data(tmp_path, location="w.bin"), load_external_data=False)
    with pytest.raises(InvalidModelError, match="give the model's path"):
        sonnx_q.prepare(model)


def test_weights_beyond_4_gb_are_mapped(tmp_path):
    path = saved_with_external_data(tmp_path, location="w.bin", offset=5 << 30, length=W.nbytes)
    with (tmp_path / "w.bin").open("wb") as file:
        file.seek(5 << 30)  # the hole takes no room
        file.write(W.tobytes())
    np.testing.assert_array_equal(sonnx_q.run_model(path, [W])[0], 2 * W)


def test_a_file_that_changed_is_an_error_and_no_crash(tmp_path):
    onnx.save(adder(), tmp_path / "m.onnx")
    source = Source(tmp_path / "m.onnx")
    os.truncate(tmp_path / "m.onnx", 10)
    with pytest.raises(InvalidModelError, match="has changed"):
        constant_of(source.model().graph.initializers["w"])


def test_edits_never_reach_the_callers_proto():
    model = adder()
    copy = Source(model).model()
    copy.graph.initializers["w"].name = "renamed"
    to_proto(copy)
    assert model == adder()


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers_and_constants(indices):
    parts = numpy_helper.from_array(np.float32([3, 4]), "w"), numpy_helper.from_array(np.int64(indices))
    sparse = helper.make_sparse_tensor(*parts, [2, 3])
    nodes = [
        helper.make_node("Constant", [], ["k"], sparse_value=sparse),
        helper.make_node("Add", ["w", "k"], ["y"]),
    ]
    model = model_of(nodes, {})
    model.graph.sparse_initializer.append(sparse)
    assert sonnx_q.run_model(model, [])["y"].tolist() == [[0, 6, 0], [0, 0, 8]]
    assert model.graph.sparse_initializer


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", ["json", "textproto", "onnxtxt", "prototxt"])
def test_the_text_formats_of_onnx_save(tmp_path, suffix):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> '
        "{ y = Add(x, w) }"
    )
    onnx.save(model, path := tmp_path / f"m.{suffix}")
    text = path.read_bytes()
    for form in text, b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"):
        path.write_bytes(form)
        assert sonnx_q.prepare(path).run([[10, 20]])[0].tolist() == [11, 22]
    assert sonnx_q.prepare(path.replace(path.with_suffix(path.suffix.upper()))).inputs[0].name == "x"
    for form in text[: len(text) // 2], b"\xff" + text, model.SerializeToString():
        path.write_bytes(form)
        with pytest.raises(sonnx_q.InvalidModelError, match=rf"m\.{suffix} is not a model in ONNX's"):
            sonnx_q.prepare(path)
