"""`max_error`, `max_size` and `effort`."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import sonnx_q
from sonnx_q.quantization.ptq import api
from tests.networks import distance, error_of, images, mlp, network, normal, resnet, tokens
from tests.quantization.ptq.test_targets import optimizing_session
from tests.support import run_onnxruntime
from tests.tools_support import parsed


def record(model):
    return json.loads(model.metadata_props[0].value)


def with_two_harmful_layers():
    """Five branches of the same relative error, of which two carry most of the output."""
    sizes = [1, 30, 1, 100, 1]
    nodes = [make_node("MatMul", ["x", f"w{i}"], [f"branch{i}"]) for i in range(5)]
    nodes.append(make_node("Sum", [node.output[0] for node in nodes], ["y"]))
    weights = {f"w{i}": normal(i, 64, 128, scale=size) for i, size in enumerate(sizes)}
    return network(nodes, normal(0, 1, 64), weights)


FEEDS = [{"x": normal(i, 100, 64)} for i in range(2)]


def branches(numbers):
    return [f"branch{i}_node" for i in numbers]


# A branch adds its share of the output times 0.085 in 4 bits, and times 0.006 in 8.
@pytest.mark.parametrize(
    ("max_error", "in_8_bits", "kept"),
    [(0.2, [], []), (0.04, [3], []), (0.01, [1, 3], []), (0.003, [1], [3]), (0, [], [3, 1, 0, 2, 4])],
)
def test_max_error_widens_the_most_harmful_layers_through_8_bits(max_error, in_8_bits, kept, caplog):
    model = with_two_harmful_layers()
    quantized = sonnx_q.quantize(model, "int4", FEEDS, max_error=max_error)
    found = record(quantized)
    assert found.get("other_formats", {}).get("int8", []) == branches(in_8_bits)
    assert found["kept_wide"][:2] == branches(kept)[:2]
    assert sorted(found["kept_wide"]) == sorted(branches(kept))
    assert all(name in caplog.text for name in branches(kept))
    assert found["error"] == pytest.approx(error_of(quantized, model, FEEDS), rel=1e-3)
    assert found["error"] <= max_error
    types = [w.data_type for w in quantized.graph.initializer if w.dims == [64, 128]]
    assert (types.count(TensorProto.INT8), types.count(TensorProto.FLOAT)) == (len(in_8_bits), len(kept))


def test_max_error_leaves_an_input_wide_before_a_weight():
    model, feeds = with_two_harmful_layers(), [{"x": feed["x"] ** 3} for feed in FEEDS]
    limit = 1.1 * error_of(sonnx_q.quantize(model, "int8", feeds, activations=False), model, feeds)
    found = record(sonnx_q.quantize(model, "int8", feeds, max_error=limit))
    assert (found["formats"], found["kept_wide"]) == ({"int8": 5}, [])
    assert set(found["float_inputs"]) == set(branches([1, 3]))


def test_max_error_holds_for_an_integer_network():
    free = error_of(sonnx_q.quantize(resnet(), "int8", images(0)), resnet(), images(0))
    quantized = sonnx_q.quantize(resnet(), "int8", images(0), max_error=free / 2)
    assert 0 < error_of(quantized, resnet(), images(0)) <= free / 2


@pytest.mark.parametrize("scheme", ["int4", "nvfp4", "int8"])
def test_max_size_gives_8_bits_to_the_layers_that_gain_most(scheme):
    model, step = with_two_harmful_layers(), 64 * 128 // 2
    four = sonnx_q.quantize(model, scheme.replace("int8", "int4"), algorithm="rtn").ByteSize()
    for more, expected in [(0.4, []), (1.8, [3]), (2.9, [1, 3]), (7, range(5))]:
        small = sonnx_q.quantize(model, scheme, FEEDS, max_size=four + more * step)
        assert small.ByteSize() <= four + more * step
        onnx.checker.check_model(small, full_check=True)
        in_8_bits = [
            w.name for w in small.graph.initializer if w.data_type == TensorProto.INT8 and w.dims[1:]
        ]
        assert sorted(name[:2] for name in in_8_bits) == [f"w{i}" for i in expected]


def tied_decoder():
    """A cache among the outputs depends on `key` alone, and the logits hardly do."""
    text = """g (int64[n] ids) => (float[n, 256] logits, float[n, 64] present) {
        x = Gather(table, ids)
        present = MatMul(x, key)
        a = MatMul(x, up)
        b = Tanh(a)
        c = MatMul(b, down)
        faint = Mul(present, little)
        h = Sum(x, c, faint)
        head = Transpose(table)
        logits = MatMul(h, head)
    }"""
    shapes = {"table": (256, 64), "key": (64, 64), "up": (64, 256), "down": (256, 64)}
    scales = {"table": 0.3, "key": 0.1, "up": 0.1, "down": 0.02}
    weights = {name: normal(i, *shape, scale=scales[name]) for i, (name, shape) in enumerate(shapes.items())}
    return parsed(text, little=np.float32(1e-3), **weights)


def ids(seed, count=4):
    return [{"ids": np.random.default_rng([seed, i]).integers(256, size=64)} for i in range(count)]


@pytest.mark.parametrize("feeds", [ids(0), None], ids=["calibrated", "without data"])
def test_max_size_takes_tables_and_spends_on_the_logits(feeds):
    four = sonnx_q.quantize(tied_decoder(), "int4", embeddings=True).ByteSize()
    small = sonnx_q.quantize(tied_decoder(), "int4", feeds, max_size=four + 256 * 64 // 2 + 1500)
    assert record(small)["other_formats"] == {"int8": ["x", "logits"]}
    assert [w.dims for w in small.graph.initializer].count([256, 64]) == 2  # the table, and `down`
    (feed,) = ids(1, 1)
    found = optimizing_session(small).run(None, feed)
    assert distance(found[:1], run_onnxruntime(tied_decoder(), feed)[:1]) < 0.06


def test_max_size_gives_8_bits_where_blocks_do_not_suit():
    nodes = [make_node("Conv", ["x", "w"], ["a"], group=32), make_node("Conv", ["a", "v"], ["y"])]
    model = network(nodes, normal(0, 1, 32, 9), {"w": normal(0, 32, 1, 9), "v": normal(1, 256, 32, 1)})
    assert record(sonnx_q.quantize(model, "int4", max_size=7000))["other_formats"] == {"int8": ["a_node"]}


def test_quick_leaves_gptq_out():
    assert record(sonnx_q.quantize(mlp(), "int4", tokens(0), effort="quick"))["algorithm"] == "awq+rtn"
    assert record(sonnx_q.quantize(mlp(), "int4", tokens(0)))["algorithm"] == "awq+gptq+bias_correction"


@pytest.mark.parametrize(
    ("build", "data", "scheme", "share"),
    [
        (mlp, tokens, "int4", 0.9),
        (mlp, tokens, "nvfp4", 1),
        (resnet, images, "int8", 1),
    ],  # these have less to tune
)
def test_tuning_improves_on_unseen_data_and_moves_no_code(build, data, scheme, share):
    model, options = build(), {"algorithm": "rtn"}
    plain = sonnx_q.quantize(model, scheme, data(0, 8), **options)
    tuned = sonnx_q.quantize(model, scheme, data(0, 8), effort="thorough", **options)
    onnx.checker.check_model(tuned, full_check=True)
    assert record(tuned)["algorithm"].endswith("+tuning")
    found = [[sonnx_q.prepare(each).run(feed)[0] for feed in data(1)] for each in (tuned, plain, model)]
    assert distance(found[0], found[2]) < share * distance(found[1], found[2])
    floats = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT32)
    codes = [
        {w.name: w.raw_data for w in x.graph.initializer if w.data_type not in floats} for x in (tuned, plain)
    ]
    assert codes[0] == codes[1]


def test_tuning_lowers_the_divergence_of_logits():
    def divergence(effort):
        small = sonnx_q.quantize(tied_decoder(), "int4", ids(0, 8), embeddings=True, effort=effort)
        p, q = (np.exp(run_onnxruntime(each, {"ids": np.arange(256)})[0]) for each in (tied_decoder(), small))
        p, q = p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)
        return (p * np.log(p / q)).sum(1).mean()

    assert divergence("thorough") < 0.8 * divergence("normal")


def test_tuning_says_that_it_needs_a_feed_to_hold_out(caplog):
    found = record(sonnx_q.quantize(mlp(), "int4", tokens(0, 1), effort="thorough"))
    assert "tuning" in found["dropped"]
    assert "tuning" not in found["algorithm"]
    assert "two feeds or more" in caplog.text


def test_a_trial_is_not_changed_by_the_trials_before_it(monkeypatch):
    """Without its largest layer, the input is smoothed by other factors, and so has another range."""

    def after(*earlier):
        def trials(pipeline, *limits):
            for names in (*earlier, branches([0, 2, 4])):
                result = pipeline._run(dict.fromkeys(names, pipeline.recipe), pipeline.recipe)
            return result

        monkeypatch.setattr(api, "_within", trials)
        feeds = [{"x": feed["x"] * np.geomspace(0.1, 30, 64, dtype=np.float32)} for feed in FEEDS]
        return sonnx_q.quantize(
            with_two_harmful_layers(), "int8", feeds, algorithm="smoothquant+percentile"
        ).graph

    assert after(branches(range(5))) == after()
