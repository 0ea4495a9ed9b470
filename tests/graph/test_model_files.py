import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import sonnx_q
from sonnx_q import InputError
from sonnx_q.graph import model_files
from sonnx_q.graph.protos import stored_tensors
from tests.texts import parsed


def scattered():
    """Weights in each place and in each encoding."""
    model = parsed("""g(bool c) => (float[999] y, int4[3001] codes) <float[1] a = {0}> {
        k = Constant<value = float[1] {0}>()
        codes = Identity(nibbles)
        y = If(c) <then_branch = t() => (float[999] p) <float[1] b = {0}> { p = Add(a, b) },
                   else_branch = e() => (float[999] q) { q = Neg(k) }>
    }""")
    rng = np.random.default_rng(0)
    for tensor in stored_tensors(model.graph):
        values = rng.random(999, np.float32)
        tensor.CopyFrom(helper.make_tensor(tensor.name, 1, [999], values, raw=tensor.name == "a"))
    nibbles = rng.integers(-8, 8, 3001).astype(ml_dtypes.int4)
    model.graph.initializer.append(numpy_helper.from_array(nibbles, "nibbles"))
    model.doc_string = "kept"
    return model


def contents(model):
    return sorted(numpy_helper.to_array(x).tobytes() for x in stored_tensors(model.graph))


def test_a_small_model_is_written_as_it_is(tmp_path):
    assert sonnx_q.save(scattered(), str(path := tmp_path / "m.onnx")) == [path]
    assert onnx.load(path) == scattered()


@pytest.mark.parametrize("from_file", [False, True])
def test_large_weights_move_to_a_file_of_their_own(tmp_path, monkeypatch, from_file):
    monkeypatch.setattr(model_files, "_MOST_INLINE_BYTES", 0)
    onnx.save(model := scattered(), path := tmp_path / "m.onnx")
    files = sonnx_q.save(path if from_file else model, path)
    assert sorted(tmp_path.iterdir()) == files
    assert path.stat().st_size < 1000
    onnx.checker.check_model(path, full_check=True)
    assert contents(found := onnx.load(path)) == contents(scattered())
    assert found.doc_string == "kept"
    assert model == scattered()


def test_weights_that_were_not_loaded_are_not_lost(tmp_path):
    onnx.save(scattered(), path := tmp_path / "m.onnx", save_as_external_data=True)
    with pytest.raises(InputError, match="'a' has external data that was not loaded"):
        sonnx_q.save(onnx.load(path, load_external_data=False), tmp_path / "copy.onnx")
