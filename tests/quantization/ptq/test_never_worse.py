"""The default recipe is no further from the float model than plain rounding is."""

import json

import numpy as np
import onnx
import pytest

import sonnx_q
from sonnx_q.quantization.ptq.targets import TARGETS
from tests.networks import distance, error_of, mlp, normal, tokens
from tests.quantization.ptq.test_targets import optimizing_session, run_openvino
from tests.support import run_onnxruntime
from tests.tools_support import parsed

WIDTH = 64


def record(model):
    return json.loads(model.metadata_props[0].value)


class RandomGraph:
    """A chain of random pieces, each from rows [n, WIDTH] to such rows."""

    def __init__(self, seed):
        self.random, self.lines = np.random.default_rng(seed), []
        self.weights = {"zero": np.array([0]), "one": np.array([1]), "rows": np.array([-1, WIDTH])}
        pieces = [
            self.gemm,
            self.residual,
            self.convolution,
            self.recurrent,
            self.gated,
            self.dead,
            self.einsum,
        ]
        x = self.dense("x")
        for piece in self.random.choice(pieces, 3):
            x = self.node(self.random.choice(["Relu", "Tanh", "Abs"]), piece(x))
        self.node("Identity", self.dense(x), name="y")
        ports = f"(float[n, {WIDTH}] x) => (float[n, {WIDTH}] y)"
        self.model = parsed(f"g {ports} {{ {' '.join(self.lines)} }}", **self.weights)
        del self.model.opset_import[1:]

    def constant(self, array):
        self.weights[name := f"w{len(self.weights)}"] = array.astype(np.float32)
        return name

    def weight(self, *shape):
        """With heavy tails."""
        return self.constant(self.random.standard_t(5, shape) * (0.5 / WIDTH) ** 0.5)

    def node(self, op, *inputs, name=None):
        self.lines.append(f"{(name := name or f'v{len(self.lines)}')} = {op}({', '.join(inputs)})")
        return name

    def dense(self, x):
        product = self.node("MatMul", x, self.weight(WIDTH, WIDTH))
        return self.node("Add", product, self.weight(WIDTH)) if self.random.random() < 0.5 else product

    def gemm(self, x):
        return self.node("Gemm<transB = 1>", x, self.weight(WIDTH, WIDTH), self.weight(WIDTH))

    def residual(self, x):
        gain = self.constant(self.random.lognormal(0, 1, WIDTH))
        return self.node("Add", x, self.dense(self.node("LayerNormalization", x, gain)))

    def convolution(self, x):
        planes, groups = (
            self.node("Unsqueeze", self.node("Transpose", x), "zero"),
            self.random.choice([1, 2, 64]),
        )
        y = self.node(
            f"Conv<pads = [1, 1], group = {groups}>", planes, self.weight(WIDTH, WIDTH // groups, 3)
        )
        return self.node("Transpose", self.node("Squeeze", y, "zero"))

    def recurrent(self, x):
        weights = [self.weight(1, 3 * WIDTH, WIDTH) for _ in "wr"]
        y = self.node(f"GRU<hidden_size = {WIDTH}>", self.node("Unsqueeze", x, "one"), *weights)
        return self.node("Reshape", y, "rows")

    def gated(self, x):
        return self.node("Mul", self.node("Sigmoid", self.dense(x)), self.dense(x))

    def dead(self, x):
        """Half of the channels become constants."""
        kept = self.node("Mul", x, self.constant(self.random.random(WIDTH) < 0.5))
        return self.dense(self.node("Add", kept, self.weight(WIDTH)))

    def einsum(self, x):
        return self.node('Einsum<equation = "nk,mk->nm">', x, self.weight(WIDTH, WIDTH))


def run_in(target, model, feed):
    if target == "onnxruntime":
        return optimizing_session(model).run(None, feed)
    return run_openvino(model, feed) if target == "openvino" else sonnx_q.prepare(model, threads=1).run(feed)


PAIRS = [(target, scheme) for target, accepts in TARGETS.items() for scheme in accepts.weights]


@pytest.mark.parametrize(("seed", "target", "scheme"), [(i, *pair) for i, pair in enumerate(PAIRS)])
def test_on_random_graphs(seed, target, scheme):
    model = RandomGraph(seed).model
    count, rows, outliers = [(1, 24, False), (3, 8, True), (8, 40, True), (8, 40, False)][seed % 4]
    feeds, (test,) = tokens(0, count, rows, outliers=outliers), tokens(1, 1, 400, outliers=outliers)
    errors = []
    for algorithm in (None, "rtn"):
        small = sonnx_q.quantize(model, scheme, feeds, algorithm=algorithm, target=target)
        onnx.checker.check_model(small, full_check=True)
        errors.append(distance(run_in(target, small, test), run_onnxruntime(model, test)))
    assert errors[0] < 1.1 * errors[1] < 0.6


def test_gptq_is_dropped_where_the_held_out_rows_are_unlike_the_others():
    model = parsed("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=normal(0, 64, 64))
    x = np.concatenate([normal(1, 7000, 4) @ normal(2, 4, 64), normal(3, 1000, 64)])
    small = sonnx_q.quantize(model, "int4", [{"x": x[::4]}], algorithm="gptq")
    assert (record(small)["algorithm"], record(small)["dropped"]) == ("rtn", {"gptq": ["y"]})
    assert small.graph == sonnx_q.quantize(model, "int4").graph


def test_a_recipe_that_harms_the_outputs_gives_way_to_plain_rounding():
    """The values that "percentile" clips are those that the output is made of."""
    model = parsed("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=normal(0, 64, 64))
    feeds = [{"x": normal(i, 2000, 64)} for i in range(2)]
    for feed in feeds:
        feed["x"][0, 0] = 300
    small = sonnx_q.quantize(model, "int8", feeds, algorithm="percentile")
    assert (record(small)["algorithm"], record(small)["dropped"]) == ("rtn+minmax", {"percentile": ["y"]})


SELECTIONS = {
    "another order": "best, rows = TopK(flat, count) picked = Gather(h, rows)",
    "another number": "keep = Greater(flat, limit) picked = Compress<axis = 0>(h, keep)",
    "noise": "noise = RandomNormalLike(h) picked = Add(h, noise)",
}


@pytest.mark.parametrize("kind", SELECTIONS)
def test_rows_that_differ_between_the_two_models_are_not_taken_for_errors(kind):
    text = f"""g (float[n, 32] x) => (float[m, 32] y) {{
        h = MatMul(x, w) score = MatMul(h, v) flat = Squeeze(score, one) {SELECTIONS[kind]}
        y = Gemm(picked, last, b)
    }}"""
    last, constants = (
        normal(2, 32, 32),
        {"count": np.array([200]), "limit": np.float32(0), "one": np.array([1])},
    )
    model = parsed(
        text, w=normal(0, 32, 32, scale=0.2), v=normal(1, 32, 1), last=last, b=normal(3, 32), **constants
    )
    small = sonnx_q.quantize(
        model, "int8", [{"x": normal(i, 1000, 32)} for i in range(4)], algorithm="gptq", effort="quick"
    )
    stored = {w.name: onnx.numpy_helper.to_array(w) for w in small.graph.initializer}
    assert distance([stored["last_quantized"] * stored["last_scale"]], [last]) < 0.02


def test_random_operators_give_the_same_file_each_time():
    text = "g (float[n, 64] x) => (float[n, 64] y) { noise = RandomNormalLike(x) y = MatMul(noise, w) }"
    first, second = (sonnx_q.quantize(parsed(text, w=normal(0, 64, 64)), "int8", tokens(0)) for _ in "12")
    assert first == second


@pytest.mark.parametrize(
    "state", ["s = Sub(x, x)", "s = Compress<axis = 0>(x, none)"], ids=["zeros", "no rows"]
)
def test_a_layer_without_data_keeps_a_float_input_and_is_named(state, caplog):
    body = f"{state} y = MatMul(x, w) z = MatMul(s, v)"
    text = f"g (float[n, 64] x) => (float[n, 64] y, float[m, 64] z) {{ {body} }}"
    model = parsed(text, w=normal(0, 64, 64), v=normal(1, 64, 64), none=np.array([False]))
    found = record(sonnx_q.quantize(model, "int8", tokens(0)))
    assert (found["uncalibrated"], found["float_inputs"]) == (["z in g"], ["z"])
    assert "z in g" in caplog.text


@pytest.mark.parametrize("rows", [1, 5, 20000])
def test_a_singular_hessian(rows):
    x = normal(0, rows, 64)
    x[:, :40], x[:, 40:50], x[:, 50:54] = 0, x[:, 60:61], 3000
    errors = [
        error_of(sonnx_q.quantize(mlp(1), "int4", [{"x": x}], algorithm=a), mlp(1), [{"x": x}])
        for a in (None, "rtn")
    ]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("scheme", ["int8", "fp8"])
def test_the_largest_float16_stays_finite(scheme):
    w = normal(0, 32, 16, scale=0.01).astype(np.float16)
    model = parsed("g (float16[n, 32] x) => (float16[n, 16] y) { y = MatMul(x, w) }", w=w)
    x = np.clip(normal(1, 64, 32, scale=30000), -65504, 65504).astype(np.float16)
    (y,) = sonnx_q.prepare(sonnx_q.quantize(model, scheme, [{"x": x}], algorithm="rtn")).run({"x": x})
    assert distance([y], [x.astype(float) @ w.astype(float)]) < 0.06


@pytest.mark.parametrize(("loudest", "in_float"), [(1, ["wave"]), (30, ["a", "wave"])])
def test_sound_is_not_rounded_where_that_drowns_its_quiet_parts(loudest, in_float):
    body = "a = Conv(x, w) s = Add(x, a) r = LeakyRelu(s) wave = Conv(r, v) y = Tanh(wave)"
    stored = {"w": normal(0, 8, 8, 1, scale=0.1), "v": normal(1, 1, 8, 1, scale=0.01)}
    model = parsed(f"g (float[1, 8, n] x) => (float[1, 1, n] y) {{ {body} }}", **stored)
    x = normal(2, 1, 8, 4000)
    x[..., :10] *= loudest
    assert (
        record(sonnx_q.quantize(model, "int8", [{"x": x}], target="onnxruntime"))["float_inputs"] == in_float
    )
