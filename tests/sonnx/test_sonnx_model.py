import copy
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.helper import make_node
from onnxruntime import quantization

import sonnx_q
from sonnx_q import InputError, autograd, layer, opt, sonnx, tensor
from sonnx_q.tensor import Tensor
from tests.support import model_of, run_onnxruntime
from tests.training import (
    check_file,
    check_gradients,
    exported,
    noise,
    parameter,
    sizes_of,
    weights_of,
)
from tests.training import fresh_mode as fresh_mode

TRAINED = {"conv/w", "conv/b", "gamma", "beta", "dense/w", "dense/b"}


def classifier():
    nodes = [
        make_node("Conv", ["image", "conv/w", "conv/b"], ["features"], "conv"),
        make_node("BatchNormalization", ["features", "gamma", "beta", "mean", "var"], ["normal"]),
        make_node("Flatten", ["normal"], ["flat"]),
        make_node("Transpose", ["dense/w"], ["turned"]),
        make_node("MatMul", ["flat", "turned"], ["product"], "dense"),
        make_node("Add", ["product", "dense/b"], ["sum"]),
        make_node("Div", ["sum", "temperature"], ["scores"]),
    ]
    shapes = {"conv/w": (5, 2, 3, 3), "dense/w": (3, 20), "dense/b": (3,)}
    weights = {name: noise(*shapes.get(name, (5,))).data / 3 for name in [*sorted(TRAINED), "mean"]}
    weights |= {"var": np.ones(5, np.float32), "temperature": np.float32(2)}
    model = model_of(nodes, {"image": noise(1, 2, 4, 4).data}, ["scores"], weights, opset=13)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("scores", 1, ["N", 3]))
    return model


def train(net, x, steps=25, rate=0.02):
    """The share of the first loss that is left."""
    net.train()
    optimizer, losses = opt.Adam(rate), []
    for _ in range(steps):
        [y] = net.forward(x)
        optimizer(loss := autograd.softmax_cross_entropy(y, np.arange(y.shape[0]) % 3))
        losses.append(float(loss))
    net.eval()
    return losses[-1] / losses[0]


def test_fine_tuning_keeps_names_and_axes():
    original = classifier()
    net, x = sonnx.SONNXModel(original, freeze="conv/*"), noise(6, 2, 4, 4)
    check_file(original, [x], net.forward(x))
    assert net.get_params().keys() == TRAINED - {"conv/w", "conv/b"}
    assert net.get_states().keys() == weights_of(original).keys()
    assert train(net, x) < 0.7
    tuned = exported([x], net(x))
    assert (tuned.graph.input, tuned.graph.output) == (original.graph.input, original.graph.output)
    before, after = weights_of(original), weights_of(tuned)
    assert before.keys() == after.keys()
    assert {name for name in before if (before[name] != after[name]).any()} == {
        *net.get_params(),
        "mean",
        "var",
    }
    for other in (noise(1, 2, 4, 4), noise(3, 2, 4, 4)):
        check_file(tuned, [other], net(other))
    with pytest.raises(InputError, match="'nothing' matches no weight"):
        net.freeze("nothing")


@pytest.mark.parametrize("frozen", ["mean", "gamma"])
def test_frozen_statistics_stay_in_use(frozen):
    original = classifier()
    net, x = sonnx.SONNXModel(original, freeze=frozen), noise(3, 2, 4, 4)
    net.train()
    check_file(original, [x], net.forward(x))


def test_dropout_drops_in_training_and_not_in_the_file():
    x = tensor.ones((100,))
    net = sonnx.SONNXModel(
        model_of([make_node("Dropout", ["x"], ["y", "mask"], ratio=0.2)], {"x": x.data}, opset=11)
    )
    net.train()
    outputs = net.forward(x)
    assert set(outputs[0].data.tolist()) == {0, 1.25}
    check_file(exported([x], outputs), [x], [x])


def test_a_copy_trains_on_its_own():
    net, x = sonnx.SONNXModel(classifier()).fake_quantize("int8", "int8"), noise(3, 2, 4, 4)
    [before] = net.forward(x)
    assert train(copy.deepcopy(net), x) < 0.7
    np.testing.assert_array_equal(net.forward(x)[0].data, before.data)


def test_a_new_head(tmp_path):
    class Transfer(sonnx.SONNXModel):
        def __init__(self, model):
            super().__init__(model)
            self.head = layer.Linear(4)

        def forward(self, *x):
            return self.head(super().forward(*x, last_layers=-4)[0])

    net, twin, x = Transfer(classifier()), Transfer(classifier()), noise(2, 2, 4, 4)
    for each in (net, twin):
        each.compile([x], is_train=False)
    net.save_states(tmp_path / "states.zip")
    twin.load_states(tmp_path / "states.zip")
    model = exported([x], [net(x)])
    assert sizes_of(model.graph.output[0]) == ["N", 4]
    assert weights_of(model).keys() & {"head.W", "conv/w", "dense/w"} == {"head.W", "conv/w"}
    check_file(model, [x], [twin(x)])


def test_narrowed_indices_are_exported_as_the_file_declares_them():
    ids = np.array([[2, 0]])
    original = model_of(
        [make_node("Gather", ["table", "ids"], ["y"])], {"ids": ids}, weights={"table": noise(3, 2).data}
    )
    x = tensor.from_numpy(ids)
    assert exported([x], sonnx.SONNXModel(original).forward(x)).graph.input == original.graph.input


@pytest.mark.parametrize("name", ["int8", "fp8", "int4", "nvfp4"])
def test_quantization_aware_training_of_a_file(name):
    net, x = sonnx.SONNXModel(classifier()).fake_quantize(name, name), noise(6, 2, 4, 4)
    assert train(net, x) < 0.5
    model = exported([x], outputs := net(x))
    assert weights_of(model)["conv/w"].itemsize == weights_of(model)["dense/w"].itemsize == 1
    assert "product.quantizer.scale" in net.get_states()
    check_file(model, [x], outputs, [sonnx_q.run_model])
    again = sonnx.SONNXModel(model)
    assert again.get_params().keys() == TRAINED
    assert (
        weights_of(exported([x], again.forward(x)))["dense/w"].tobytes()
        == weights_of(model)["dense/w"].tobytes()
    )
    assert train(again, x) < 1
    partly = sonnx.SONNXModel(classifier()).fake_quantize(name, exclude="dense/w")
    assert weights_of(exported([x], partly.forward(x)))["dense/w"].dtype == np.float32


def test_a_file_that_onnx_runtime_quantized(tmp_path):
    x = noise(6, 2, 4, 4)
    batches = iter([{"image": x.data}])
    reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
    quantization.quantize_static(
        classifier(), tmp_path / "q.onnx", reader, per_channel=True, op_types_to_quantize=["Conv"]
    )
    net = sonnx.SONNXModel(tmp_path / "q.onnx")
    before, unchanged = weights_of(onnx.load(tmp_path / "q.onnx")), weights_of(exported([x], net.forward(x)))
    assert before.keys() == unchanged.keys()
    for name, weight in before.items():
        np.testing.assert_array_equal(unchanged[name], weight, strict=True)
    assert train(net, x) < 0.5
    after = weights_of(model := exported([x], outputs := net(x)))
    changed = {name for name in before if (before[name] != after[name]).any()}
    assert changed == {
        "conv/w_quantized",
        "conv/b_quantized",
        "gamma",
        "beta",
        "mean",
        "var",
        "dense/w",
        "dense/b",
    }
    check_file(model, [x], outputs)


@pytest.mark.parametrize(
    ("codes", "scale"),
    [
        (np.int32([2**31 - 1, -(2**25) - 1]), np.float32(0.1)),
        (np.array([-0.0, 3], ml_dtypes.float4_e2m1fn), np.float32([1, 0])),
        (np.int8([127, -127]), np.float16(0.0123)),
    ],
)
def test_codes_that_rounding_would_lose(codes, scale):
    x = Tensor(data=np.ones(2, scale.dtype))
    nodes = [make_node("DequantizeLinear", ["q", "s"], ["w"], axis=0), make_node("Mul", ["x", "w"], ["y"])]
    net = sonnx.SONNXModel(model_of(nodes, {"x": x.data}, weights={"q": codes, "s": scale}, opset=23))
    assert net.get_params().keys() == {"q"}
    assert weights_of(exported([x], net.forward(x)))["q"].tobytes() == codes.tobytes()


def branch(*nodes):
    return helper.make_graph(
        nodes, "branch", [], [helper.make_tensor_value_info(nodes[-1].output[0], 1, [2])]
    )


def test_an_if_trains_and_is_exported_whole():
    node = make_node(
        "If",
        ["flag"],
        ["y"],
        then_branch=branch(make_node("Mul", ["scaled", "w"], ["a"])),
        else_branch=branch(
            make_node("Constant", [], ["c"], value_floats=[1.0, 2.0]), make_node("Sub", ["c", "w"], ["b"])
        ),
    )
    x, yes, no = noise(2), Tensor(data=True), Tensor(data=False)
    nodes = [make_node("Mul", ["x", "w"], ["scaled"]), node]
    net = sonnx.SONNXModel(
        model_of(nodes, {"x": x.data, "flag": yes.data}, weights={"w": np.float32([2, 3])})
    )
    check_file(exported([x, yes], net.forward(x, yes)), [x, no], net.forward(x, no))
    net.train()
    for flag, expected in (yes, 2 * x.data * [2, 3]), (no, [-1, -1]):
        [(_, gradient)] = autograd.backward(tensor.sum(net.forward(x, flag)[0]))
        np.testing.assert_allclose(gradient.data, expected, 1e-6)


def body_of(nodes, inputs, outputs):
    types = {"i": 7, "go": 9}
    ports = [
        [helper.make_tensor_value_info(n, types.get(n, 11), None) for n in names]
        for names in (inputs, outputs)
    ]
    return helper.make_graph(nodes, "body", *ports)


CELL = [
    make_node("MatMul", ["h", "w"], ["p"]),
    make_node("Add", ["p", "step"], ["s"]),
    make_node("Tanh", ["s"], ["next"]),
]
RECURRENCES = {
    "Loop": make_node(
        "Loop",
        ["count", "", "start"],
        ["last", "all"],
        body=body_of(
            [make_node("Gather", ["x", "i"], ["step"]), *CELL], ["i", "go", "h"], ["go", "next", "s"]
        ),
    ),
    "Scan": make_node(
        "Scan",
        ["start", "x"],
        ["last", "all"],
        body=body_of(CELL, ["h", "step"], ["next", "s"]),
        num_scan_inputs=1,
        scan_input_axes=[1],
        scan_input_directions=[1],
        scan_output_axes=[-1],
        scan_output_directions=[1],
    ),
}


@pytest.mark.parametrize("node", RECURRENCES.values(), ids=RECURRENCES)
@pytest.mark.parametrize("output", [0, 1])
def test_gradients_pass_through_recurrences(node, output):
    x, w, start = (noise(*shape).as_type(np.float64).data for shape in [(3, 3), (3, 3), (3,)])
    net = sonnx.SONNXModel(model_of([node], {"x": x}, node.output, {"w": w, "start": start, "count": 3}))
    assert net.get_params().keys() == {"w", "start"}
    given = parameter(x)
    check_gradients(lambda: net.forward(given)[output], [given, *net.get_params().values()])
    check_file(exported([given], outputs := net.forward(given)), [given], outputs)


def test_a_loop_is_exported_as_one_node():
    ports = [helper.make_tensor_value_info(*facts) for facts in [("i", 7, []), ("go", 9, []), ("h", 1, [2])]]
    results = [ports[1], helper.make_tensor_value_info("next", 1, [2])]
    body = helper.make_graph([make_node("Mul", ["h", "w"], ["next"])], "body", ports, results)
    x, count = noise(2), Tensor(data=2)
    node = make_node("Loop", ["count", "", "x"], ["y"], body=body)
    net = sonnx.SONNXModel(
        model_of([node], {"x": x.data, "count": count.data}, weights={"w": np.float32([2, 3])})
    )
    model = exported([x, count], net.forward(x, count))
    np.testing.assert_allclose(
        run_onnxruntime(model, {"x": x.data, "count": np.array(3)})[0], x.data * [8, 27], 1e-6
    )


@pytest.mark.parametrize("form", ["float", "fake quantized", "stored codes"])
def test_a_pickled_model_trains_on_as_the_original_does(form):
    net, x = sonnx.SONNXModel(classifier(), freeze=["conv/b", "mean"]), noise(6, 2, 4, 4)
    if form != "float":
        net.fake_quantize("int8", "int8")
    train(net, x, steps=3)
    if form == "stored codes":
        train(net := sonnx.SONNXModel(exported([x], net(x))), x, steps=3)
    twin = pickle.loads(pickle.dumps(net))
    assert train(twin, x, steps=3) == train(net, x, steps=3) < 1
    np.testing.assert_array_equal(twin(x)[0].data, net(x)[0].data)
    assert twin.get_params().keys() == net.get_params().keys()


SEQUENCES = """
<ir_version: 10, opset_import: ["": 21]>
sequences (double[4, 3] x) => (double[M, N] y) <int64 one = {1}, int64 last = {-1}, int64[2] sizes = {1, 3}> {
    rows = SplitToSequence<keepdims = 0>(x)
    uneven = SplitToSequence(x, sizes)
    row = SequenceAt(rows, last)
    block = SequenceAt(uneven, one)
    start = SequenceConstruct(row, row)
    count = SequenceLength(rows)
    grown = Loop<body = step (int64 i, bool go, seq(double[3]) found) => (bool on, seq(double[3]) more) {
        on = Identity(go)
        state = SequenceAt(found, last)
        given = SequenceAt(rows, i)
        product = MatMul(state, block)
        next = Add(product, given)
        more = SequenceInsert(found, next)
    }>(count, , start)
    inserted = SequenceInsert(grown, row, one)
    fewer = SequenceErase(inserted, one)
    maybe = Optional(fewer)
    items = OptionalGetElement(maybe)
    y = ConcatFromSequence<axis = -1, new_axis = 1>(items)
}
"""


def test_gradients_pass_through_sequences():
    net, x = (
        sonnx.SONNXModel(onnx.parser.parse_model(SEQUENCES)),
        parameter(noise(4, 3).as_type(np.float64).data),
    )
    check_gradients(lambda: net.forward(x)[0], [x])
    check_file(exported([x], outputs := net.forward(x)), [x], outputs)
