"""What `compare` says of the outputs, and of each layer's part in their error."""

import numpy as np
import onnx
import pytest

import sonnx_q
from tests.generation import decoders
from tests.tools_support import normal, parsed

X = {"x": normal(64, 32)}
W, V = normal(32, 32, seed=1), normal(32, 32, seed=2)
TWO_PATHS = "a = MatMul(x, w)  b = MatMul(x, v)  c = Mul(b, faint)  {} = Add(a, c)"


def two_paths(w, v, output="y", inside=False):
    body = TWO_PATHS.format("z" if inside else output)
    if inside:
        body = f"""{output} = If(yes) <then_branch = t() => (float[64, 32] z) {{ {body} }},
            else_branch = e() => (float[64, 32] n) {{ n = Neg(x) }}>"""
    text = f"g(float[64, 32] x) => (float[64, 32] {output}) {{ {body} }}"
    return parsed(text, w=w, v=v, faint=np.float32(0.01), yes=np.array(True))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("output", ["y", "logits"])
def test_layers_rank_by_what_their_error_does_to_the_output(output, inside):
    w, v = W + 0.01 * normal(32, 32, seed=3), V + 0.2 * normal(32, 32, seed=4)
    original = two_paths(W, V, output, inside)
    a, b = sonnx_q.compare(original, two_paths(w, v, output, inside), X).ranked[:2]
    assert (a.name, b.name) == ("a", "b")
    assert a.own_error < b.own_error / 10
    for layer, alone in ((a, (w, V)), (b, (W, v))):
        found = sonnx_q.compare(original, two_paths(*alone, output, inside), X).outputs[output]
        assert layer.effect == pytest.approx(found.kl_divergence or found.error, rel=0.3)


def test_a_shift_that_a_mean_does_not_cancel_counts_in_full():
    def pooled(shift):
        text = "g(float[64, 32] x) => (float y) { s = Add(x, shift)  y = ReduceMean<keepdims = 0>(s) }"
        return parsed(text, shift=np.float32(shift))

    found = sonnx_q.compare(pooled(1), pooled(1.01), X)
    assert found.ranked[0].effect == pytest.approx(found.error, rel=0.01)


def test_logits_are_judged_by_their_tokens_and_caches_do_not_count(tmp_path):
    for name in ("lm", "other"):
        decoders.optimum(tmp_path / name)
        decoders.add_tokenizer(tmp_path / name)
    changed = onnx.load(path := tmp_path / "other/model.onnx")
    [head] = (w for w in changed.graph.initializer if w.name == "head")
    head.CopyFrom(onnx.numpy_helper.from_array(decoders.W["head"] * np.float32(0.9), "head"))
    onnx.save(changed, path)
    found = sonnx_q.compare(tmp_path / "lm", tmp_path / "other", "some text to read")
    ids = list(b"some text to read")
    p, q = (
        x - np.logaddexp.reduce(x, -1, keepdims=True)
        for x in np.multiply.outer([1, 0.9], decoders.truth(ids))
    )
    logits = found.outputs["logits"]
    assert logits.kl_divergence == pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), rel=1e-3)
    assert logits.perplexity == pytest.approx(
        [np.exp(-x[range(16), ids[1:]].mean()) for x in (p, q)], rel=1e-3
    )
    assert logits.top1_agreement == 1
    assert [name for name, y in found.outputs.items() if not y.is_cache] == ["logits"]
    assert "the worst of 4 caches" in str(found)


def test_a_cache_is_not_the_worst_output():
    def model(factor):
        text = 'g(float[64, 32] x) => (y, "present.0") { y = Relu(x)  "present.0" = Mul(x, k) }'
        return parsed(text, k=np.float32(factor))

    found = sonnx_q.compare(model(1), model(2), X)
    assert (found.error, found.outputs["present.0"].error) == (0, 1)


def test_both_models_draw_the_same_noise():
    model = parsed("g(float[64, 32] x) => (y) { noise = RandomNormalLike(x)  y = Add(x, noise) }")
    found = sonnx_q.compare(model, model, [X, X])
    assert found.error == found.ranked[0].own_error == 0


def test_lengths_that_differ_are_named():
    def model(count):
        return parsed("g(float[64, 32] x) => (y) { y = Tile(x, times) }", times=np.array([count, 1]))

    assert "y: the shapes differ, [64, 32] against [128, 32]" in str(sonnx_q.compare(model(1), model(2), X))


def test_a_blamed_call_of_a_function_can_be_excluded():
    text = """g(float[64, 32] x) => (float[64, 32] y) { a = own.Dense(x, w)  y = own.Dense(a, v) }
        <domain: "own", opset_import: ["": 21]> Dense(p, q) => (r) { r = MatMul(p, q) }"""
    model = parsed(text, w=W, v=V)
    worst = sonnx_q.compare(model, sonnx_q.quantize(model, "int4"), X).ranked[0]
    rest = sonnx_q.compare(model, sonnx_q.quantize(model, "int4", exclude=worst.name), X)
    assert [x.name for x in rest.layers if not x.own_error] == [worst.name]
