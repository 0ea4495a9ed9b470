import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs
import pytest
from onnx import TensorProto

from sonnx_q import InputError
from sonnx_q.quantization import qdq_utils as q
from tests.support import run_onnxruntime
from tests.tools_support import assert_near, attributes, nodes, normal, parsed, run_checked, weights

W, X = normal(40, 3), normal(2, 40, seed=1)
CODES = np.random.default_rng(0).integers(-8, 8, W.shape).astype(np.int8)
BLOCKED = np.abs(normal(3, 3)) / 4 + np.float32(0.2)
STEPS = BLOCKED.repeat(16, 0)[:40]
BLOCKS = {"axis": 0, "block_size": 16}


def graph_of(body="y = MatMul(x, w)", opset=21, x="float[2,40] x"):
    return gs.import_onnx(parsed(f"g ({x}) => (float[2,3] y) {{{body}}}", opset, w=W))


def test_the_makers_name_and_type_their_objects():
    scale, shape = np.ones(2, np.float16), [2, 3]
    made = [
        (q.make_gs_scale("n", scale), gs.Constant, "n_scale", np.float16),
        (q.make_gs_awq_scale("n", scale), gs.Constant, "n_awq_scale", np.float16),
        (q.make_gs_zp("n", shape, TensorProto.INT8), gs.Constant, "n_zp", np.int8),
        (q.make_gs_quantized_weight("n", CODES, TensorProto.INT8), gs.Constant, "n_i4", np.int8),
        (q.make_gs_quantize_output("n", shape, TensorProto.INT4), gs.Variable, "n_QuantizeLinear_Output", 22),
        (q.make_gs_dequantize_output("n", shape, np.float16), gs.Variable, "n_DequantizeLinear_Output", "f2"),
        (q.make_gs_pre_quant_scale_output("n", shape, np.float32), gs.Variable, "n_PQS_Tensor", np.float32),
    ]
    for tensor, kind, name, dtype in made:
        assert (type(tensor), tensor.name, tensor.dtype) == (kind, name, dtype)
    x, y = gs.Variable("x"), gs.Variable("y")
    for node, op, name, attrs in [
        (q.make_gs_quantize_node("n", [x], [y]), "QuantizeLinear", "n_QuantizeLinear", {}),
        (q.make_gs_dequantize_node("n", [x], [y], BLOCKS), "DequantizeLinear", "n_DequantizeLinear", BLOCKS),
        (q.make_gs_pre_quant_scale_node("n", [x], [y]), "Mul", "n_PQS", {}),
    ]:
        assert (node.op, node.name, node.attrs, node.inputs, node.outputs) == (op, name, attrs, [x], [y])


@pytest.mark.parametrize("dtype", [np.int8, np.float32, ml_dtypes.int4])
def test_a_4_bit_constant_is_exported_packed(dtype):
    constant = q.make_gs_quantized_weight("n", np.array([1, -2, 7]).astype(dtype), TensorProto.INT4)
    graph = gs.Graph([gs.Node("Identity", inputs=[constant], outputs=[gs.Variable("y")])])
    (tensor,) = gs.export_onnx(graph).graph.initializer
    assert (tensor.data_type, tensor.dims, tensor.raw_data) == (TensorProto.INT4, [3], b"\xe1\x07")


@pytest.mark.parametrize("values", [[8], [0.5], [float("nan")], ["1"]])
def test_codes_that_the_type_cannot_hold_are_refused(values):
    with pytest.raises(InputError, match="int4 cannot hold"):
        q.make_gs_quantized_weight("n", np.array(values), TensorProto.INT4)


@pytest.mark.parametrize("given", [BLOCKS, None])
@pytest.mark.parametrize("offset", [0, 8])
def test_dq_nodes_replace_the_weight(offset, given):
    graph, zero_points = graph_of(), {"w": np.full((3, 3), offset)} if offset else None
    assert q.insert_dq_nodes(graph, {"w": BLOCKED}, {"w": CODES + offset}, given, zero_points) is None
    model = gs.export_onnx(graph)
    stored = {name: w.dtype.name for name, w in weights(model).items()}
    assert stored == {"w_scale": "float32"} | (
        {"w_i4": "uint4", "w_zp": "uint4"} if offset else {"w_i4": "int4"}
    )
    for got in (run_checked(model, x=X), run_onnxruntime(model, {"x": X})):
        assert_near(got, [X @ (CODES * STEPS)], 1e-5)


@pytest.mark.parametrize(
    ("scale", "steps", "layout"),
    [
        (BLOCKED, STEPS, BLOCKS),
        (BLOCKED[:2], BLOCKED[:2].repeat(20, 0), {"axis": 0, "block_size": 20}),
        (BLOCKED[0], BLOCKED[:1], {}),
        (STEPS[:, 0], STEPS[:, :1], {"axis": 0}),
        (np.float64(0.25), 0.25, {}),
    ],
)
def test_qdq_nodes_get_the_layout_of_their_scale(scale, steps, layout):
    graph = graph_of()
    q.insert_qdq_nodes(graph, {"w": scale}, graph.tensors())
    model = gs.export_onnx(graph)
    assert [node.name for node in nodes(model)] == ["w_QuantizeLinear", "w_DequantizeLinear", "y"]
    assert attributes(nodes(model)[0]) == attributes(nodes(model)[1]) == layout
    assert_near(run_checked(model, x=X), [X @ (np.clip(np.rint(W / steps), -8, 7) * steps)], 1e-5)


def test_trt_nodes_are_in_their_domain_and_run(monkeypatch):
    monkeypatch.setattr("sonnx_q.quantization.qdq_utils._make._uses_trt_ops", False)  # restored afterwards
    q.use_trt_qdq_ops()
    graph = graph_of()
    q.insert_qdq_nodes(graph, {"w": BLOCKED}, graph.tensors())
    model, wanted = gs.export_onnx(graph), [X @ (np.clip(np.rint(W / STEPS), -8, 7) * STEPS)]
    written = [(node.domain, node.op_type) for node in nodes(model)[:2]]
    assert written == [("trt", "TRT_INT4QuantizeLinear"), ("trt", "TRT_INT4DequantizeLinear")]
    assert_near(run_checked(model, x=X), wanted, 1e-5)
    assert_near(run_checked(q.qdq_to_dq(model), x=X), wanted, 1e-5)
    assert weights(model)["w"].dtype == ml_dtypes.int4


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_pre_quant_scale_divides_the_activation(is_transposed):
    graph = graph_of("y = Gemm<transA = 1>(x, w)", x="float[40,2] x") if is_transposed else graph_of()
    scale = np.linspace(0.5, 2, 40, dtype=np.float32)
    with pytest.raises(InputError, match="call insert_dq_nodes"):
        q.insert_pre_quant_scale_nodes(graph, {"w": "x"}, {"w": scale})
    q.insert_dq_nodes(graph, {"w": BLOCKED}, {"w": CODES}, BLOCKS)
    q.insert_pre_quant_scale_nodes(graph, {"w": "x"}, {"w": scale})
    model = gs.export_onnx(graph)
    assert [(n.name, *n.input, *n.output) for n in nodes(model, "Mul")] == [
        ("w_PQS", "x", "w_awq_scale", "w_PQS_Tensor")
    ]
    assert_near(run_checked(model, x=X.T if is_transposed else X), [X / scale @ (CODES * STEPS)], 1e-5)


@pytest.mark.parametrize(("dtype", "stored"), [(np.float16, np.float16), (np.float64, np.float32)])
def test_a_scale_of_another_type_than_its_weight_gives_a_valid_model(dtype, stored):
    graph = graph_of()
    q.insert_dq_nodes(graph, {"w": BLOCKED.astype(dtype)}, {"w": CODES}, BLOCKS)
    q.insert_pre_quant_scale_nodes(graph, {"w": "x"}, {"w": np.full(40, 2.0)})
    model = gs.export_onnx(graph)
    assert weights(model)["w_scale"].dtype == stored
    assert_near(run_checked(model, x=X), [X / 2 @ (CODES * STEPS)], 2e-3)


def test_a_weight_is_replaced_for_readers_in_subgraphs():
    body = """c = Constant<value = bool {1}>() a = MatMul(x, w) y = If(c) <
        then_branch = t () => (float[2,3] s) { b = MatMul(x, w) s = Add(a, b) },
        else_branch = e () => (float[2,3] n) { n = Neg(a) }>"""
    graph = graph_of(body)
    q.insert_dq_nodes(graph, {"w": BLOCKED}, {"w": CODES}, BLOCKS)
    model = gs.export_onnx(graph)
    assert "w" not in weights(model)
    assert_near(run_checked(model, x=X), [2 * X @ (CODES * STEPS)], 1e-5)


def test_the_opset_is_raised_only_where_no_node_changes_its_meaning(caplog):
    plain, old = graph_of(opset=13), graph_of("a = MatMul(x, w) y = Softmax(a)", opset=11)
    for graph in (plain, old):
        q.insert_dq_nodes(graph, {"w": BLOCKED}, {"w": CODES}, BLOCKS)
    assert_near(run_checked(gs.export_onnx(plain), x=X), [X @ (CODES * STEPS)], 1e-5)
    assert old.opset == 11
    assert "Softmax cannot stay" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"w": BLOCKED, "v": BLOCKED}, {"w": CODES}), "weight named 'v'"),
        (({"w": BLOCKED}, {}), "quantized_weights has no entry"),
        (({"w": BLOCKED}, {"w": CODES.T}), "but its codes"),
        (({"w": BLOCKED}, {"w": CODES + 8}, BLOCKS, {}), "zero_points has no entry"),
        (({"w": BLOCKED}, {"w": CODES}, {"axis": 0, "block_size": 8}), "does not fit"),
    ],
)
def test_a_failure_leaves_the_graph_alone(arguments, message):
    graph = graph_of()
    with pytest.raises(InputError, match=message):
        q.insert_dq_nodes(graph, *arguments)
    assert gs.export_onnx(graph) == gs.export_onnx(graph_of())


def test_graphsurgeon_is_optional():
    script = (
        "import sys; sys.modules['onnx_graphsurgeon'] = None\n"
        "from sonnx_q.quantization import qdq_utils; qdq_utils.make_gs_zp('n', [1], 3)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "UnsupportedError: this function needs onnx-graphsurgeon" in result.stderr


def test_a_pre_quant_scale_on_the_right_operand():
    graph = gs.import_onnx(parsed("g (float[3,3] x) => (float[40,3] y) { y = MatMul(w, x) }", w=W))
    scale, x = np.float32([1, 2, 4]), normal(3, 3)
    q.insert_dq_nodes(graph, {"w": BLOCKED}, {"w": CODES}, BLOCKS)
    q.insert_pre_quant_scale_nodes(graph, {"w": "x"}, {"w": scale})
    assert_near(run_checked(gs.export_onnx(graph), x=x), [CODES * STEPS / scale @ x], 1e-5)
