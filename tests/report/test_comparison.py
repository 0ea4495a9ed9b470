import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node
from onnxruntime import quantization

import sonnx_q
from sonnx_q.report.distance import Distance
from tests.networks import distance, error_of, images, mlp, network, normal, resnet, tokens


def spoil(model, name, factor):
    (tensor,) = (w for w in model.graph.initializer if w.name == name)
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(factor), name))


@pytest.mark.parametrize(
    ("scheme", "role", "factor"), [("int8", 1, 1.3), ("int4", 1, 1.5), ("int8", 0, 0.2), ("int8", 0, 40)]
)
def test_a_spoiled_scale_deep_in_a_model_ranks_first(scheme, role, factor):
    model = mlp(20)
    quantized = sonnx_q.quantize(model, scheme, tokens(0, 2))
    producers = {node.output[0]: node for node in quantized.graph.node}
    spoil(quantized, producers[producers["product11"].input[role]].input[1], factor)
    report = sonnx_q.compare(model, quantized, tokens(1, 2))
    assert report.ranked[0].name == "product11_node"
    assert report.ranked[0].own_error > 2 * report.ranked[1].own_error
    assert (report.ranked[0].clipped > 0.05) == (factor < 1)
    assert report.error == pytest.approx(error_of(quantized, model, tokens(1, 2)), rel=0.05)


def test_own_and_accumulated_errors_and_clipping_by_hand():
    x, w = np.float32([[1, 2], [3, 40]]), np.float32([[1, 2], [3, 4]])
    first, second = make_node("MatMul", ["x", "w"], ["a"]), make_node("MatMul", ["a", "v"], ["y"])
    original = network([first, second], x, {"w": w, "v": w})
    pair = [make_node("QuantizeLinear", ["x", "s"], ["q"]), make_node("DequantizeLinear", ["q", "s"], ["d"])]
    nodes = [*pair, make_node("MatMul", ["d", "w"], ["a"]), second]
    report = sonnx_q.compare(
        original, network(nodes, x, {"w": w, "v": w * 2, "s": np.float32(1 / 8)}), {"x": x}
    )
    narrow = np.minimum(x, 255 / 8)
    a, y = report.layers
    assert (a.name, a.op_type, a.clipped, y.clipped) == ("a_node", "MatMul", 0.25, 0)
    assert a.own_error == a.accumulated_error == pytest.approx(distance([narrow @ w], [x @ w]))
    assert y.own_error == pytest.approx(1)
    assert y.accumulated_error == report.error == pytest.approx(distance([narrow @ w @ w * 2], [x @ w @ w]))
    assert report.outputs["y"].largest_difference == np.abs(narrow @ w @ w * 2 - x @ w @ w).max()
    assert report.first_non_finite is None


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("pool", ["GlobalAveragePool", "GlobalLpPool"])  # it leaves the second wide
def test_a_model_quantized_by_onnxruntime(form, pool, tmp_path):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter(images(0))

        def get_next(self):
            return next(self.feeds, None)

    model = resnet()
    model.graph.node[-3].op_type = pool
    onnx.save(model, wide := tmp_path / "wide.onnx")
    options = {
        "quant_format": quantization.QuantFormat[form],
        "activation_type": quantization.QuantType.QUInt8,
    }
    quantization.quantize_static(wide, narrow := tmp_path / "narrow.onnx", Reader(), **options)
    sound = sonnx_q.compare(wide, narrow, images(0))
    assert sound.ranked[0].own_error < 0.03
    assert max(x.clipped for x in sound.layers if x.op_type in ("Conv", "Add")) < 0.01  # a Relu is no loss
    spoil(changed := onnx.load(narrow), "w1_scale", 0.5)
    report = sonnx_q.compare(wide, changed, images(0))
    assert report.ranked[0].name == "inner_node"
    assert report.ranked[1].own_error < 0.03


def in_type(dtype):
    """The sum of a square, a mask of -inf, and a difference that is NaN once the square overflows."""
    nodes = [
        make_node("Add", ["x", "mask"], ["masked"]),
        make_node("Mul", ["x", "x"], ["square"]),
        make_node("Sub", ["square", "square"], ["y"]),
    ]
    return network(
        nodes, np.zeros(2, dtype), {"mask": np.array([0, -np.inf], dtype)}, outputs=("y", "masked")
    )


def test_the_first_overflow_is_found_and_a_mask_is_not_one():
    feeds = [{"x": np.float32([1, 2])}, {"x": np.float32([1, 300])}]
    report = sonnx_q.compare(in_type(np.float32), in_type(np.float16), iter(feeds))
    found = report.first_non_finite
    assert (found.kind, found.value, found.feed) == ("overflow", "square", 1)
    assert report.ranked[0].name == "square_node"
    assert report.outputs["masked"].error == 0
    assert json.loads(report.to_json())["outputs"]["y"]["error"] is None
    assert "First overflow: 'square'" in str(report)


def test_the_first_nan_may_be_in_a_value_that_the_original_lacks():
    x = np.float32([-1, 1])
    changed = network([make_node("Sqrt", ["x"], ["root"]), make_node("Mul", ["root", "root"], ["y"])], x, {})
    found = sonnx_q.compare(
        network([make_node("Identity", ["x"], ["y"])], x, {}), changed, x
    ).first_non_finite
    assert (found.kind, found.value) == ("nan", "root")


def test_the_table_and_json_rank_alike():
    report = sonnx_q.compare(mlp(8), sonnx_q.quantize(mlp(8), "int4"), tokens(0, 1))
    names = [layer["name"] for layer in json.loads(report.to_json())["layers"]]
    assert names == [layer.name for layer in report.ranked]
    assert [line.split()[0] for line in report.table(None).splitlines() if "_node" in line] == names
    assert "and 8 more" in str(report)


def test_renamed_ports_match_by_position_and_integer_outputs_count():
    x = normal(0, 4)
    original = network([make_node("Cast", ["x"], ["y"], to=TensorProto.INT64)], x, {})
    changed = onnx.compose.add_prefix(original, "new_")
    assert sonnx_q.compare(original, changed, {"x": x}).outputs["y"].error == 0
    with pytest.raises(sonnx_q.InputError, match="outputs do not correspond"):
        sonnx_q.compare(in_type(np.float32), changed, {"x": x})
    with pytest.raises(sonnx_q.InputError, match="inputs is empty"):
        sonnx_q.compare(original, original, [])


def test_a_mask_does_not_hide_the_error_beside_it():
    x, mask = np.float32([[3, 4, 5]]), np.float32([0, 0, np.finfo(np.float32).min])
    nodes = [make_node("Add", ["x", "mask"], ["y"])]
    original, changed = (network(nodes, x, {"mask": m}) for m in (mask, mask + np.float32([1, 0, 0])))
    assert sonnx_q.compare(original, changed, {"x": x}).error == pytest.approx(1 / 5)


def test_a_corrected_bias_is_not_blamed():
    x, w, b = np.split(np.random.default_rng(0).standard_normal((97, 32), np.float32), [64, 96])
    nodes = [make_node("MatMul", ["x", "w"], ["a"]), make_node("Add", ["a", "b"], ["y"])]
    model, feeds = network(nodes, x, {"w": w, "b": b[0]}), [{"x": x + 5}]
    report = sonnx_q.compare(
        model, sonnx_q.quantize(model, "int4", feeds, algorithm="bias_correction"), feeds
    )
    assert [(x.op_type, x.output, x.own_error) for x in report.layers] == [("MatMul", "y", report.error)]


def test_maps_are_compared_by_their_values():
    assert Distance.between([{1: 3.0, 2: 4.0}], [{2: 4.5, 1: 3.0}]) == Distance(0.25, 25, 0.5)


def test_two_quantizers_that_stand_for_one_relu_clip_nothing():
    x = np.float32([[1, -2], [3, 4]])
    ending = make_node("Add", ["a", "b"], ["y"])
    both = [make_node("Neg", ["r"], ["a"]), make_node("Neg", ["r"], ["b"]), ending]
    original = network([make_node("Neg", ["x"], ["n"]), make_node("Relu", ["n"], ["r"]), *both], x, {})
    nodes = [make_node("Neg", ["x"], ["r"])]
    for name in "ab":
        nodes.append(make_node("QuantizeLinear", ["r", f"s{name}", "z"], [f"q{name}"]))
        nodes.append(make_node("DequantizeLinear", [f"q{name}", f"s{name}", "z"], [f"d{name}"]))
        nodes.append(make_node("Neg", [f"d{name}"], [name]))
    parameters = {"sa": np.float32(0.25), "sb": np.float32(0.5), "z": np.uint8(0)}
    report = sonnx_q.compare(original, network([*nodes, ending], x, parameters), {"x": x})
    assert report.error == 0
    assert {layer.clipped for layer in report.layers} == {0}
