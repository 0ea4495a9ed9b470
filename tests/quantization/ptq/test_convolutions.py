"""Folding and equalization, for int8 convolutional networks."""

import numpy as np
import pytest

import sonnx_q
from sonnx_q.quantization.ptq import pipeline
from tests.networks import error_of
from tests.tools_support import nodes, normal, parsed

GAINS = np.geomspace(1, 0.01, 8, dtype=np.float32)


def feeds(seed):
    return [{"x": normal(2, 4, 10, 10, seed=[seed, i])} for i in range(4)]


def network(body, **more):
    """Between its first and last layers, channels differ in size by a factor of 100."""
    weights = {
        "w": normal(8, 4, 1, 1) * GAINS[:, None, None, None],
        "b": normal(8, seed=1) * GAINS,
        "depthwise": normal(8, 1, 3, 3, seed=2),
        "mixing": normal(8, 8, 1, 1, seed=3) * (GAINS[:, None] / GAINS)[..., None, None] / 3,
        "last": normal(4, 8, 1, 1, seed=4) / GAINS[:, None, None],
        "nought": np.float32(0),
        "six": np.float32(6),
    }
    text = f"g(float[n, 4, 10, 10] x) => (float[n, c, h, w] y) {{ a = Conv(x, w, b) {body} }}"
    return parsed(text, **{name: x for name, x in (weights | more).items() if name in text})


DEPTHWISE = "Conv<group = 8, pads = [1, 1, 1, 1]>"
BODIES = {
    "relu": f"r = Relu(a)  d = {DEPTHWISE}(r, depthwise)  y = Conv(d, last)",
    "relu6": f"r = Clip(a, nought, six)  d = {DEPTHWISE}(r, depthwise)  y = Conv(d, last)",
    "residual": "m = Conv(a, mixing)  s = Add(a, m)  p = MaxPool<kernel_shape=[2, 2]>(s)  y = Conv(p, last)",
    "gate": "p = GlobalMaxPool(a)  m = Conv(p, gating)  g = Sigmoid(m)  s = Mul(g, a)  y = Conv(s, last)",
    "concat": "r = Relu(a)  c = Concat<axis = 1>(a, r)  y = Conv<group = 2>(c, last)",
    "transposed": "r = LeakyRelu(a)  y = ConvTranspose(r, turned)",
    "float": "t = Softsign(a)  y = Conv(t, last)",
    "pinned": "r = Relu(a)  m = Conv(r, last)  t = ReduceSum(r)  y = Add(m, t)",
}
MORE = {
    "gating": normal(8, 8, 1, 1) / GAINS[:, None, None],
    "turned": normal(8, 4, 2, 2) / GAINS[:, None, None, None],
}


@pytest.mark.parametrize("name", BODIES)
def test_equalization_changes_no_output_and_saves_small_channels(name, monkeypatch):
    model, plain = network(BODIES[name], **MORE), {"algorithm": "rtn"}
    small = sonnx_q.quantize(model, "int8", feeds(0), algorithm="smoothquant+rtn")
    errors = [
        error_of(x, model, feeds(1)) for x in (small, sonnx_q.quantize(model, "int8", feeds(0), **plain))
    ]
    assert errors[0] == errors[1] if name == "pinned" else errors[0] < errors[1] / 2
    assert len(nodes(small, "Mul")) == (name in ("gate", "float"))

    monkeypatch.setattr(pipeline.Pipeline, "finished", _only_the_reference)
    assert error_of(sonnx_q.quantize(model, "int8", feeds(0)), model, feeds(0)) < 1e-6


def _only_the_reference(self, plan):
    return pipeline.Result(self.reference(plan, self.recipe).model, self.recipe, plan, pipeline.Notes())


def test_compare_sees_through_equalization():
    model = network(BODIES["relu"])
    found = sonnx_q.compare(model, sonnx_q.quantize(model, "int8", feeds(0)), feeds(0))
    assert [x.name for x in found.layers] == ["a", "r", "d", "y"]
    assert max(x.own_error for x in found.layers) < 0.05


def test_what_paddle_writes_behind_a_convolution_is_folded():
    body = """i = Identity(a)  s = Add(i, shift)  m = Mul(six, s)  u = Sub(shift, m)  v = Div(u, six)
        r = Relu(v)  y = Conv(r, last)"""
    model = network(body, shift=(normal(8, seed=5) * GAINS).reshape(1, 8, 1, 1))
    small = sonnx_q.quantize(model, "int8", feeds(0))
    assert {node.op_type for node in nodes(small)} == {"QuantizeLinear", "DequantizeLinear", "Conv", "Relu"}
    assert error_of(small, model, feeds(0)) < 0.05


def test_a_term_that_varies_along_the_width_is_no_bias():
    model = network("s = Add(a, shift)  y = Conv(s, last)", shift=normal(10) / 100)
    assert nodes(sonnx_q.quantize(model, "int8", feeds(0)), "Add")


def test_every_layer_that_compare_blames_can_be_excluded():
    model = network(BODIES["residual"])
    small = sonnx_q.quantize(model, "int8", feeds(0), algorithm="rtn")
    blamed = [x.name for x in sonnx_q.compare(model, small, feeds(1)).layers if x.own_error]
    assert "s" in blamed
    rest = sonnx_q.quantize(model, "int8", feeds(0), algorithm="rtn", exclude="s")
    assert {x.name: x.own_error for x in sonnx_q.compare(model, rest, feeds(1)).layers}["s"] == 0
    for name in blamed:
        sonnx_q.quantize(model, "int8", feeds(0), algorithm="rtn", exclude=name)
