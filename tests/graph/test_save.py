import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from sonnx_q import InvalidModelError
from sonnx_q.graph.save import _outline, to_proto
from sonnx_q.graph.source import Source
from tests.support import model_of
from tests.texts import parsed


def rewritten(model):
    proto = to_proto(Source(model).model())
    onnx.checker.check_model(proto, full_check=True)
    return proto


@pytest.mark.parametrize("output", ["y", "float[n, 2] y", "float[n, 9] y", "int8[1] y"])
@pytest.mark.parametrize("inner", ["float[n, 2] a", "int64[3] a"])
def test_stale_and_missing_declarations(output, inner):
    proto = rewritten(parsed(f"g(float[n, 2] x) => ({output}) <{inner}> {{ y = Neg(a)  a = Relu(x) }}"))
    assert proto.graph.output[0].type == proto.graph.input[0].type


def test_the_ir_version_rises_with_the_element_types():
    model = model_of([], {}, ["w"], {"w": np.zeros(2, ml_dtypes.float4_e2m1fn)}, opset=13)
    model.ir_version = 7
    assert rewritten(model).ir_version == 11


def test_weights_of_a_file_end_up_in_the_proto(tmp_path):
    weight = np.arange(5000, dtype=np.float32)
    model = model_of([helper.make_node("Neg", ["w"], ["y"])], {}, weights={"w": weight})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    assert rewritten(tmp_path / "m.onnx").graph.initializer[0].raw_data == weight.tobytes()


def test_inference_is_shown_no_weight_wherever_it_lies():
    """It would fail on a model above 2 GB."""
    model = parsed("""g(bool c) => (float[9999] y) <float[1] a = {0}> {
        k = Constant<value = float[1] {0}>()
        y = If(c) <then_branch = t() => (p) <float[1] b = {0}> { p = Add(a, b) },
                   else_branch = e() => (q) { q = Neg(k) }>
    }""")
    constant, choice = model.graph.node
    for tensor in (*model.graph.initializer, constant.attribute[0].t, *choice.attribute[0].g.initializer):
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.zeros(9999, np.float32), tensor.name))
    assert _outline(rewritten(model)).ByteSize() < 1000


def test_map_types_survive():
    model = parsed(
        "g(float[1, 1] x) => (y) { y = ai.onnx.ml.ZipMap<classlabels_int64s = [3]>(x) }", ai_onnx_ml=1
    )
    by_number = helper.make_map_type_proto(
        TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    model.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(by_number))
    assert rewritten(model).graph.output == model.graph.output


def test_an_ill_typed_graph_is_not_written():
    with pytest.raises(InvalidModelError, match=r"ill-typed.*Add"):
        rewritten(parsed("g(float[2] x, int8[2] n) => (float[2] y) { y = Add(x, n) }"))
