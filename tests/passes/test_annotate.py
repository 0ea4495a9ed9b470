import onnx_ir as ir

from sonnx_q.graph.source import Source
from sonnx_q.passes.annotate import annotate
from tests.tools_support import parsed


def annotated(text, opset=21):
    model = Source(parsed(text, opset)).model()
    nodes = list(model.graph)
    annotate(model)
    assert list(model.graph) == nodes
    return ir.convenience.create_value_mapping(model.graph)


def test_stale_declarations_give_way_and_true_ones_stay():
    text = "g (float[N,3] x) => (float[1,N,3] y) <int8[7] a> {a = Relu(x) y = Unsqueeze<axes = [0]>(a)}"
    values = annotated(text, 11)
    assert (values["a"].dtype, values["a"].shape.rank(), values["a"].shape[1]) == (ir.DataType.FLOAT, 2, 3)
    assert values["y"].shape == ir.Shape([1, "N", 3])


def test_a_custom_result_has_the_type_that_its_readers_imply_or_none():
    body = "a, i = own.Thing(x) r = Relu(a) y = Gather(r, i)"
    values = annotated(f"g (int64[2] x) => (float16[2] y) {{{body}}}")
    assert (values["a"].dtype, values["i"].dtype) == (ir.DataType.FLOAT16, None)
