"""Each exporter's spelling must come out as the fused kernels, with no step in Python."""

from collections import Counter

import numpy as np
import pytest

import sonnx_q
from sonnx_q.compiler.pipeline import optimized
from sonnx_q.graph.nodes import nodes_of
from sonnx_q.graph.source import Source
from sonnx_q.kernels.machine import Plan, Unsupported
from tests.runtime import spellings
from tests.runtime.plans import assert_same, by_definition, kernels_of
from tests.support import run_onnxruntime

UNFUSED = {"python", "softmax", "matmul", "reduce"}
ENCODER = {"attention": 1, "normalize": 1}
KERNELS = {
    spellings.torchscript: ENCODER | {"rotate": 2, "linear float32": 6},
    spellings.dynamo: ENCODER | {"linear float32": 5},
    spellings.optimum: ENCODER | {"if": 1, "linear float32": 5},
    spellings.genai: {"attention": 1, "normalize": 2, "rotate": 2, "kv_append": 2, "linear uint4": 5},
    spellings.onnxruntime_optimizer: {"attention": 1, "normalize": 2, "linear float32": 3},
    spellings.paddle: ENCODER | {"linear float32": 3},
    spellings.tf2onnx: ENCODER | {"linear float32": 4},
    spellings.keras: ENCODER | {"linear float32": 5},
}


@pytest.mark.parametrize("spelling", KERNELS, ids=lambda spelling: spelling.__name__)
def test_a_layer_is_fused(spelling):
    model, feed = spelling()
    rep = sonnx_q.prepare(model)
    for actual, expected in zip(rep.run(feed), run_onnxruntime(model, feed), strict=True):
        np.testing.assert_allclose(actual, expected, 0, 4e-6 * np.abs(expected).max())
    used = Counter(kernels_of(rep, feed))
    assert not UNFUSED & used.keys(), str(rep.profile(feed))
    assert {kernel: used[kernel] for kernel in KERNELS[spelling]} == KERNELS[spelling]


@pytest.mark.parametrize("spelling", KERNELS, ids=lambda spelling: spelling.__name__)
def test_its_activation_is_one_node(spelling):
    op_types = {node.op_type for node in nodes_of(optimized(Source(spelling()[0]).model()))}
    assert len(op_types & {"Gelu", "Swish", "HardSwish"}) == 1
    assert not op_types & {"Erf", "Tanh", "Sigmoid", "Clip", "Identity"}


@pytest.mark.parametrize("spelling", KERNELS, ids=lambda spelling: spelling.__name__)
def test_every_step_can_fall_back(spelling, monkeypatch):
    """Heads stay grouped, as they are when only attention falls back."""
    model, feed = spelling()
    add_step = Plan.add_step

    def refuse_most(plan, kind, *more):
        if kind not in (None, "grouped_heads", "if"):
            raise Unsupported(kind)
        return add_step(plan, kind, *more)

    monkeypatch.setattr(Plan, "add_step", refuse_most)
    rep = sonnx_q.prepare(model)
    assert set(kernels_of(rep, feed)) <= {"python", "if"}
    for actual, expected in zip(rep.run(feed), by_definition(model, feed), strict=True):
        assert_same(actual, expected)


def test_layers_share_their_positions():
    g = spellings.Writer(21)
    x, tables = "x", (g.Identity(g.weight(16, 8)), g.Identity(g.weight(16, 8)))
    for _ in range(3):
        inputs = x, x, x, None, None, "last", "total", *tables
        y, _, _ = g.GroupQueryAttention(
            *inputs, num_heads=2, kv_num_heads=2, do_rotary=1, outputs=3, domain=spellings.MS
        )
        x = g.Add(x, y)
    model, feed = g.model({"x": g.weight(1, 5, 32), "last": np.int32([4]), "total": np.array(5, np.int32)}, x)
    used = Counter(kernels_of(sonnx_q.prepare(model), feed))
    assert (used["attention"], used["range"], used["gather"]) == (3, 1, 3)  # cos, sin and a check
