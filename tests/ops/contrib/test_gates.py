"""The gates and norms that stand around experts and linear attention."""

import ml_dtypes
import numpy as np
import pytest

import sonnx_q
from tests.ops.cases import floats, normal, table
from tests.ops.contrib.layers import check_layer, sigmoid
from tests.ops.contrib.oracle import ms


def cases(dtype):
    def x(*shape, seed=0):
        return normal(*shape, dtype=dtype, seed=seed)

    streams, flat, two = x(2, 3, 4, 6), x(2, 3, 24), {"num_branches": 4}
    return [
        ms(
            "LinearAttentionGate", x(2, 3, 4) * 9, normal(4), normal(4, seed=1), x(2, 3, 4, seed=1), outputs=2
        ),
        ms("LinearAttentionGate", x(2, 3, 4), normal(4), normal(4, seed=1)),
        ms("GatedRMSNorm", flat, x(6), x(2, 3, 24, seed=1)),
        ms("GatedRMSNorm", flat, x(24), x(2, 3, 24, seed=1), activation="sigmoid", epsilon=0.5),
        ms("GatedAdd", flat, x(2, 3, 24, seed=1), x(2, 3, 1)),
        ms("ScaledSiLU", flat, alpha=0.3),
        ms("ScaledSiLU", flat, np.float32(1.7), alpha=0.3),
        ms("BranchwiseRMSNorm", streams, epsilon=0.5),
        *(ms("BranchwiseRMSNorm", flat, x(*shape), **two) for shape in ((24,), (4, 6), (6,))),
        *(ms("HyperConnectionPreMix", streams, x(2, 3, *shape, seed=1)) for shape in ((4,), (4, 1), (4, 6))),
        ms("HyperConnectionPreMix", flat, normal(2, 3, 24, seed=1), reduction_scale=0.25, **two),
        ms("HyperConnectionPostMix", streams, x(2, 3, 6), x(2, 3, 4)),
        ms("HyperConnectionPostMix", flat, x(2, 3, 6), x(2, 3, 4, 6, seed=1), x(2, 3, 4, 4), **two),
        ms(
            "EngramGate",
            streams,
            x(2, 3, 4, 6, seed=1),
            x(2, 3, 6),
            *(x(4, 6, seed=i) for i in range(3)),
            outputs=2,
        ),
    ]


@table(*cases(np.float32), *cases(np.float16))
def test_as_onnxruntime_has_them(case):
    check_layer(case, native=case.op_type != "EngramGate")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_swiglu(dtype):
    both = normal(3, 10, dtype=dtype)
    gate, up = np.split(both.astype(np.float64), 2, 1)
    check_layer(ms("SwiGLU", both), expected=[(gate * sigmoid(gate) * up).astype(dtype)])
    options = {"limit": 0.5, "activation_alpha": 1.7, "activation_beta": 1.0, "round_activation": 1}
    activated = (np.minimum(gate, 0.5) * sigmoid(1.7 * np.minimum(gate, 0.5))).astype(dtype)
    expected = (activated * (np.clip(up, -0.5, 0.5) + 1)).astype(dtype)
    check_layer(ms("SwiGLU", *np.split(both, 2, 1), **options), expected=[expected], error=1e-6)


def test_a_projected_gate_rounds_each_stage():
    x, y, gate, weight = (normal(*s, dtype=ml_dtypes.bfloat16) for s in ((3, 8), (1, 3, 8), (3, 5), (5, 1)))
    projected = (gate.astype(np.float32) @ weight.astype(np.float32)).astype(x.dtype)
    expected = x + y[0] * sigmoid(projected.astype(np.float32)).astype(x.dtype)
    check_layer(ms("GatedAdd", x, y[0], gate, weight), expected=[expected], error=1e-9)


def test_a_slow_decay_keeps_its_digits(isa):
    a = floats(-80, -30, -17, -10, 0, 10, 100)
    [decay] = ms("LinearAttentionGate", a[None, None], a * 0, a * 0 - 2).run()
    np.testing.assert_allclose(decay[0, 0], -2 * np.logaddexp(0, a.astype(np.float64)), 1e-6)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (ms("GatedRMSNorm", normal(2, 8), normal(3), normal(2, 8)), "no multiple"),
        (ms("GatedRMSNorm", normal(2, 8), normal(4), normal(1, 8)), "gate has shape"),
        (ms("GatedAdd", normal(2, 8), normal(2, 8), normal(2, 8)), "gate has shape"),
        (ms("LinearAttentionGate", normal(1, 2, 4), normal(1), normal(4)), "dt_bias"),
        (ms("BranchwiseRMSNorm", normal(2, 8), num_branches=3), "equal groups"),
        (ms("HyperConnectionPreMix", normal(2, 4, 3), normal(8)), "mix has shape"),
        (ms("HyperConnectionPostMix", normal(2, 4, 3), normal(1, 3), normal(2, 4)), "block_output"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(sonnx_q.SonnxError, match=message):
        case.run()
