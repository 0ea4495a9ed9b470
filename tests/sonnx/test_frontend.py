import numpy as np
import onnx
import pytest
from onnx import helper

from sonnx_q import InputError, autograd, layer, sonnx, tensor
from sonnx_q.tensor import Tensor
from tests.support import needs_onnx_1_24, run_onnxruntime
from tests.training import check_file, exported, noise, parameter, sizes_of, weights_of
from tests.training import fresh_mode as fresh_mode


def test_inputs_are_matched_by_identity_and_outputs_may_be_anything():
    a, b, unused, w = noise(2, name="a"), noise(2), noise(1), parameter([1.0, 2.0])
    difference = b - a * w
    inputs, outputs = [a, b, unused], [difference, difference, a, w, autograd.relu(difference)]
    model = exported(inputs, outputs, model_name="several")
    assert len(inputs) == 3
    assert (model.graph.name, model.producer_name) == ("several", "sonnx_q")
    assert [x.name for x in model.graph.input] == ["a", "input_1", "input_2"]
    assert [y.name for y in model.graph.output] == [f"output_{i}" for i in range(5)]
    check_file(model, inputs, outputs)
    assert exported(inputs, outputs, model_name="several") == model


def test_what_singa_programs_list_as_inputs_but_never_feed():
    norm, x = layer.BatchNorm2d(), noise(1, 2, 1, 1)
    y = autograd.clip(norm(x).reshape((2, 1)), 0.5)
    model = exported([x, norm.running_mean, (2, 1), 0.5], [y])
    np.testing.assert_allclose(sonnx.prepare(model).run([x.data])[0], y.data, 1e-6)
    assert (sonnx.prepare(model).run([x, tensor.ones((2,)) * 100])[0].data == 0.5).all()


def test_an_input_may_have_been_computed():
    x = noise(3) / 255
    model = exported([x], [autograd.exp(x)])
    assert [node.op_type for node in model.graph.node] == ["Exp"]


def test_weights_have_their_present_values_and_distinct_names():
    first, second, x = layer.Linear(2, bias=False), layer.Linear(2, bias=False), noise(1, 2)
    y = second(first(x))
    first.W.set_value(3)
    model = exported([x], [y])
    assert weights_of(model).keys() == {"W", "W_1"}
    check_file(model, [x], [second(first(x))])


def test_the_opset_is_the_lowest_that_holds_the_graph():
    x = noise(2, 4)
    assert exported([x], [layer.LayerNorm()(x)]).opset_import == [helper.make_opsetid("", 21)]
    assert exported([x], [x + 1], opset=22).opset_import[0].version == 22
    y = layer.RMSNorm()(x)
    assert exported([x], [y]).opset_import[0].version == 23
    with pytest.raises(InputError, match=r"opset 22 is too low: this RMSNormalization .* needs opset 23"):
        exported([x], [y], opset=22)
    assert not exported([x], [autograd.leakyrelu(x)]).graph.node[0].attribute


def test_dynamic_axes():
    def forward(x):
        batch, length, _ = autograd.shape(x)
        return (x + autograd.arange(0, length)[:, None]).reshape([batch, length, 2, 2]), x.reshape([-1, 4])

    x = noise(2, 3, 4, name="x")
    model = exported([x], forward(x), dynamic_axes={"x": {0: "batch", 1: "length"}, "output_1": {0: "rows"}})
    assert sizes_of(model.graph.input[0]) == ["batch", "length", 4]
    assert sizes_of(model.graph.output[0])[2:] == [2, 2]
    assert sizes_of(model.graph.output[1]) == ["rows", 4]
    for other in (noise(1, 7, 4), noise(5, 1, 4)):
        check_file(model, [other], forward(other))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x.reshape([x.shape[0], -1]),
        lambda x: x.reshape([x.shape[0] * 2, 4]),
        lambda x: autograd.cat([x, tensor.zeros(x.shape)], 1),
    ],
)
def test_a_baked_axis_is_reported(forward, batch):
    x = noise(batch, 2, 4)
    with pytest.raises(InputError, match=r"dynamic axis of 'input' was baked into (Reshape|Concat)"):
        exported([x], [forward(x)], dynamic_axes={"input": [0]})


def test_deep_residual_graphs_need_no_recursion():
    x = y = noise(2)
    for _ in range(1000):
        y = y - autograd.tanh(y)
    model = exported([x], [y])
    assert len(model.graph.node) == 2000


def test_bad_requests():
    x = noise(2)
    with autograd.no_record():
        unrecorded = x + 1
    for arguments, message in [
        (([x], [unrecorded]), "no output was computed from these inputs"),
        (([x.clone()], [x + 1]), "no output was computed from these inputs"),
        (([x, x], [x + 1]), "listed twice"),
        (([x.data], [x + 1]), "not ndarray"),
        (([x], []), "no output to export"),
        (([x], [x + 1], "m", {"x": [0]}), "dynamic_axes names 'x'; there are input, output"),
        (([x], [x + 1], "m", {x: [1]}), "names axis 1 of 'input'"),
        (([x], [x + 1], "m", None, 11), "opset is 11"),
    ]:
        with pytest.raises(InputError, match=message):
            sonnx.to_onnx(*arguments)


def test_a_graph_can_be_put_together_from_single_operators():
    x = Tensor(data=np.arange(8, dtype=np.float32).reshape(2, 4), name="x")
    images = x.reshape([2, 2, 2, 1])
    clipped = autograd.clip(images, max=5)
    inputs, weights, nodes = [helper.make_tensor_value_info("x", 1, x.shape)], [], []
    for y in (images, clipped):
        nodes += sonnx.SingaFrontend.singa_op_to_onnx_node(y.creator, y)
        assert sonnx.SingaFrontend.handle_special_ops(y.creator, inputs, weights) is None
    assert [w.name for w in weights] == [f"{images.creator.name}:shape", f"{clipped.creator.name}:max"]
    output = helper.make_tensor_value_info(clipped.creator.output_name(0), 1, clipped.shape)
    graph = helper.make_graph(nodes, "by hand", inputs, [output], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    onnx.checker.check_model(model, full_check=True)
    assert run_onnxruntime(model, {"x": x.data})[0].ravel().tolist() == [0, 1, 2, 3, 4, 5, 5, 5]
    assert len(sonnx.SingaFrontend.singa_to_onnx_graph([x], [clipped]).node) == 2


def test_single_operators_with_statistics_and_codes():
    y, weights = layer.BatchNorm2d()(noise(1, 2, 1, 1)), []
    sonnx.SingaFrontend.handle_special_ops(y.creator, [], weights)
    assert [w.name for w in weights] == [f"{y.creator.name}:mean", f"{y.creator.name}:var"]
    rounding = layer.Linear(2, bias=False).fake_quantize("int8")(noise(1, 2)).creator.sources[1].node
    [node] = sonnx.SingaFrontend.singa_op_to_onnx_node(rounding, None)
    assert (node.op_type, node.output) == ("DequantizeLinear", [rounding.output_name(0)])


@needs_onnx_1_24
def test_a_gemm_of_a_vector_raises_the_opset():
    x = noise(2, 4)
    row = noise(4)
    assert exported([row], [autograd.gemm(row, x, transB=1)]).opset_import[0].version > 21
