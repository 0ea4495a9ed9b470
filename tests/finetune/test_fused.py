"""Export hands back the fused operators that a file had, with what training has made of their weights."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import sonnx_q
from sonnx_q import sonnx
from tests.finetune.fused_models import contrib, decoder, encoder, octets, tensors, train
from tests.networks import distance, normal
from tests.support import model_of, run_onnxruntime
from tests.tools_support import attributes, nodes, weights
from tests.training import fresh_mode as fresh_mode


def exported(net, feed, **options):
    """A file that gives, in ONNX Runtime, what the model gives."""
    net.eval()
    xs = tensors(feed)
    ys = net(*xs)
    model = sonnx_q.to_onnx(xs, ys, **options)
    assert distance(run_onnxruntime(model, feed), [y.data for y in ys]) < 1e-5
    return model


def spelled(model):
    return [(x.domain, x.op_type, attributes(x), list(x.input), list(x.output)) for x in model.graph.node]


@pytest.mark.parametrize("build", [decoder, encoder])
def test_an_untrained_file_comes_back_as_it_was(build):
    model, feed = build()
    back = exported(sonnx.SONNXModel(model), feed)
    assert spelled(back) == spelled(model)
    np.testing.assert_equal(weights(back), weights(model))


def test_trained_codes_are_packed_into_the_nodes_bytes_and_a_tied_table_keeps_its_own():
    model, feed = decoder()
    back = exported(train(sonnx.SONNXModel(model), feed), feed)
    assert [x.op_type for x in back.graph.node] == [x.op_type for x in model.graph.node]
    before, after = weights(model), weights(back)
    assert after.keys() - before.keys() == {"head_1"}
    assert [np.array_equal(before[name], after[name]) for name in ("qkv0", "qkv1", "head")] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_rows_that_end_inside_a_block_are_packed_with_their_padding(bits):
    feed = {"x": normal(0, 3, 40)}
    stored = {
        "b": octets(0, 6, 2, 4 * bits),
        "s": np.full((6, 2), 0.02, np.float32),
        "z": octets(1, 6, -(-bits // 4)),
    }
    model = model_of(
        [contrib("MatMulNBits", "x,b,s,z", "y", K=40, N=6, bits=bits, block_size=32)], feed, weights=stored
    )
    back = exported(train(sonnx.SONNXModel(model), feed), feed)
    assert spelled(back) == spelled(model)
    assert not np.array_equal(weights(back)["b"], stored["b"])
    np.testing.assert_array_equal(weights(back)["b"][:, 1, bits:], stored["b"][:, 1, bits:])


def test_a_node_with_a_quantizer_inside_is_exported_decomposed():
    model, feed = encoder()
    back = exported(train(sonnx.SONNXModel(model).fake_quantize("int8", exclude="qkv1"), feed), feed)
    assert [x.input[1] for x in nodes(back, "Attention")] == ["qkv1"]
    assert weights(back)["qkv0"].dtype == np.int8


def test_the_parts_can_be_asked_for():
    model, feed = encoder()
    back = exported(sonnx.SONNXModel(model), feed, decompose=True)
    assert [x.domain for x in back.opset_import] == [""]
    onnx.checker.check_model(back, full_check=True)


def test_parts_that_check_their_inputs_are_standard_too():
    feed = {"x": normal(0, 2, 3, 8), "ends": np.int32([3, 2])}
    model = model_of([contrib("MultiHeadAttention", "x,x,x,,ends", "y", num_heads=2)], feed)
    back = exported(sonnx.SONNXModel(model), feed, decompose=True)
    onnx.checker.check_model(back, full_check=True)
    assert [x.domain for x in back.opset_import] == [""]
    with pytest.raises(sonnx_q.InputError):
        sonnx_q.run_model(back, feed | {"ends": np.int32([3, -1])})


@pytest.mark.parametrize(("opset", "count"), [(None, 1), (23, 1), (21, 0)])
def test_a_standard_operator_is_decomposed_for_an_opset_that_lacks_it(opset, count):
    feed = {"x": normal(0, 1, 2, 3, 4)}
    model = model_of([make_node("Attention", ["x"] * 3, ["y"], is_causal=1)], feed, opset=23)
    assert len(nodes(exported(sonnx.SONNXModel(model), feed, opset=opset), "Attention")) == count
