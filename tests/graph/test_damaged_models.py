"""Whatever a changed byte does to a model, it runs or raises a SonnxError."""

import contextlib
import random

import numpy as np

import sonnx_q
from tests.texts import parsed

MODEL = parsed(
    """g(float[1, 1, 2, 2] x, bool c) => (float[1, 4] y) <float[4] s = {1, 1, 2, 1}, int64[2] to = {1, -1}> {
        a = Resize<mode = "linear">(x, "", s)
        b = local.f<slope = 0.5>(a)
        d = If(c) <then_branch = t() => (float[1, 1, 4, 2] p) { p = com.microsoft.QuickGelu(b) },
                   else_branch = e() => (float[1, 1, 4, 2] q) { q = MeanVarianceNormalization(b) }>
        y = Reshape(d, to)
    }
    <domain: "local", opset_import: ["": 21]> f<slope>(p) => (q)
    { q = LeakyRelu<alpha: float = @slope>(p) }""",
    local=1,
    com_microsoft=1,
).SerializeToString()


def test_changed_bytes(tmp_path):
    chance, path, ran = random.Random(0), tmp_path / "m.onnx", 0
    for _ in range(800):
        damaged = bytearray(MODEL)
        damaged[chance.randrange(len(damaged))] = chance.choice([0, 1, 2, 3, 8, 200, 255])
        path.write_bytes(damaged)
        with contextlib.suppress(sonnx_q.SonnxError):
            sonnx_q.run_model(path, [np.ones((1, 1, 2, 2), np.float32), True])
            ran += 1
    assert 0 < ran < 400
