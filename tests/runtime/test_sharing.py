"""Weights belong to the model, plans share them, and state belongs to the caller."""

import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import sonnx_q
from sonnx_q.kernels.kernel import Weights
from sonnx_q.runtime import executable
from tests.ops.cases import codes, ints, normal
from tests.runtime.plans import assert_same, by_definition, graph
from tests.texts import parsed

FEED = {"x": normal(4, 160)}
WEIGHTS = {name: normal(160, 160, seed=i) / 12 for i, name in enumerate("uw")} | {"b": normal(160)}
LAYERS = "a = MatMul(x, u) \n c = Add(a, b) \n r = Relu(c) \n y = MatMul(r, w)"


@pytest.fixture
def packings(monkeypatch):
    """Grows by one whenever weights are packed."""
    calls, packed = [], Weights.packed
    monkeypatch.setattr(Weights, "packed", lambda self, engine: calls.append(1) or packed(self, engine))
    return calls


def test_some_of_the_declared_outputs_compile_nothing(monkeypatch):
    rep = sonnx_q.prepare(graph(LAYERS, FEED, WEIGHTS, outputs=("r", "y")))
    whole = rep.run(FEED)
    monkeypatch.delattr(executable, "Program")
    for names in ["y"], ["r"], ["y", "r", "y"]:
        for name, result in zip(names, rep.run(FEED, names), strict=True):
            np.testing.assert_array_equal(result, whole[name])


def test_an_output_that_is_not_asked_for_is_not_computed():
    feed = FEED | {"i": ints(0)}
    rep = sonnx_q.prepare(graph("y = Relu(x) \n z = Gather(x, i)", feed, outputs=("y", "z")))
    np.testing.assert_array_equal(rep.run(feed | {"i": ints(99)}, ["y"])[0], np.maximum(FEED["x"], 0))


def test_inner_values_and_overrides_pack_nothing_again(packings):
    model = graph(LAYERS, FEED, WEIGHTS)
    model.graph.input.extend(helper.make_tensor_value_info(n, 1, WEIGHTS[n].shape) for n in "ub")
    rep = sonnx_q.prepare(model)
    x, u, w, b = FEED["x"], *WEIGHTS.values()
    for feed in {}, {"b": -b}, {"u": w}:
        a, y = rep.run(FEED | feed, ["a", "y"])
        assert_same(a, x @ feed.get("u", u))
        assert_same(y, np.maximum(a + feed.get("b", b), 0) @ w)
    assert len(packings) == 2


def test_the_codes_of_a_fused_operator_are_shared_too(packings):
    weights = {"w": codes(np.uint8, 512, 10, 16), "s": normal(512, 10)}
    text = "a = com.microsoft.MatMulNBits <K = 320, N = 512, block_size = 32> (x, w, s) \n y = Relu(a)"
    feed = {"x": normal(2, 320)}
    a, y = sonnx_q.prepare(graph(text, feed, weights)).run(feed, ["a", "y"])
    np.testing.assert_array_equal(y, np.maximum(a, 0))
    assert len(packings) == 1


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize(
    ("text", "weights"),
    [
        (
            "d = DequantizeLinear <block_size = 32> (c, s) \n w = Transpose(d)",
            {"c": codes(np.int8, 160, 160).astype(ml_dtypes.int4), "s": normal(160, 5)},
        ),
        ("w = DequantizeLinear(c, s)", {"c": codes(np.int8, 160, 160), "s": normal(160)}),
    ],
)
def test_a_backward_product_reads_the_weights_of_the_forward_one(packings, text, weights, precision):
    text += "\n y = MatMul(x, w) \n t = Transpose(w) \n z = MatMul(x, t)"
    model = graph(text, FEED, weights, outputs=("y", "z"))
    assert_same(sonnx_q.prepare(model, precision=precision).run(FEED)[1], by_definition(model, FEED)[1])
    assert len(packings) == 1


def branches(outer):
    model = parsed("""g (float[4, 160] x, bool flag) => (y) {
        y = If(flag) <then_branch = a () => (t) { t = MatMul(x, w) },
                      else_branch = a () => (e) { e = MatMul(x, w) }>
    }""")
    owners = [model.graph] if outer else [attribute.g for attribute in model.graph.node[0].attribute]
    for owner, w in zip(owners, WEIGHTS.values(), strict=False):
        owner.initializer.append(numpy_helper.from_array(w, "w"))
    return model


@pytest.mark.parametrize(("outer", "count"), [(True, 1), (False, 2)])
def test_branches_share_a_weight_but_not_a_name(packings, outer, count):
    rep = sonnx_q.prepare(branches(outer))
    for feed in (FEED | {"flag": np.array(flag)} for flag in (True, False)):
        assert_same(rep.run(feed)[0], by_definition(branches(outer), feed)[0])
    assert len(packings) == count


@pytest.mark.parametrize("external", [False, True])
def test_a_rep_goes_on_working_when_its_file_is_replaced(tmp_path, external):
    for name, weights in ("old", WEIGHTS), ("new", {name: -w for name, w in WEIGHTS.items()}):
        (tmp_path / name).mkdir()
        model = graph(LAYERS, FEED, weights)
        onnx.save(model, tmp_path / name / "m.onnx", save_as_external_data=external, location="m.data")
    rep = sonnx_q.prepare(tmp_path / "old" / "m.onnx")
    for file in (tmp_path / "new").iterdir():
        os.replace(file, tmp_path / "old" / file.name)
    again = sonnx_q.prepare(graph(LAYERS, FEED, WEIGHTS))
    for ours, theirs in zip(rep.run(FEED, ["a", "y"]), again.run(FEED, ["a", "y"]), strict=True):
        np.testing.assert_array_equal(ours, theirs)
