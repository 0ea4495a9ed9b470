import tracemalloc

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import sonnx_q
from sonnx_q.quantization.ptq.layouts import Im2col
from tests.networks import mlp, network, normal, tokens
from tests.support import run_onnxruntime


def peak_of(work):
    tracemalloc.start()
    work()
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return most


def test_output_is_the_file_of_the_model_that_would_be_returned(tmp_path):
    onnx.save(mlp(), source := tmp_path / "float.onnx")
    assert sonnx_q.quantize(source, "int4", tokens(0), output=str(tmp_path / "a.onnx")) == tmp_path / "a.onnx"
    assert onnx.load(tmp_path / "a.onnx") == sonnx_q.quantize(source, "int4", tokens(0))
    with pytest.raises(sonnx_q.InputError, match=r"float\.onnx"):
        sonnx_q.quantize(source, "int4", output=source)


def test_a_few_layers_are_held_at_a_time(tmp_path):
    def peak(depth):
        onnx.save(mlp(depth, 256), path := tmp_path / f"{depth}.onnx")
        feeds = tokens(0, 1, width=256)
        return peak_of(
            lambda: sonnx_q.quantize(path, "int4", feeds, effort="quick", output=tmp_path / "a.onnx")
        )

    _, shallow, deep = map(peak, (2, 8, 24))  # the first run imports
    assert deep - shallow < 16 * 256 * 256 * 4 / 2


def test_a_convolutions_input_is_not_unfolded_whole():
    x = normal(0, 1, 8, 400, 400)
    model = network([make_node("Conv", ["x", "w"], ["y"])], x, {"w": normal(1, 8, 8, 5, 5)})
    assert peak_of(lambda: sonnx_q.quantize(model, "int8", [{"x": x}])) < 8 * x.nbytes  # there are 25 taps


@pytest.mark.parametrize(
    ("op", "groups", "window"),
    [
        ("Conv", 2, {"pads": (2, 0, 1, 3), "strides": (2, 1), "dilations": (1, 2)}),
        ("Conv", 1, {"auto_pad": "SAME_LOWER", "strides": (3, 2)}),
        ("ConvTranspose", 1, {"pads": (1, 0, 0, 1), "strides": (2, 3), "output_padding": (1, 0)}),
    ],
)
def test_picked_rows_times_the_weight_are_rows_of_the_output(op, groups, window):
    x, w = normal(0, 2, 4, 7, 9), normal(1, 4, 4 // groups, 3, 2)
    model = network([make_node(op, ["x", "w"], ["y"], group=groups, **window)], x, {"w": w})
    (y,) = run_onnxruntime(model, {"x": x})
    im2col = Im2col(1, 1, op, (3, 2), tuple(window.items()), groups)
    assert im2col.count(x) == y.size // 4
    picked = np.arange(1, y.size // 4, 3)
    by_tap = w.transpose(2, 3, 1, 0) if op == "Conv" else w.transpose(2, 3, 0, 1)
    matrix = by_tap.reshape(-1, groups, 4 // groups).swapaxes(0, 1)
    np.testing.assert_allclose(
        im2col.input_rows(x, picked) @ matrix, im2col.output_rows(y, picked), atol=1e-5
    )
