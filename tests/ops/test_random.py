import numpy as np
import pytest
from onnx import TensorProto

import sonnx_q
from tests.ops.cases import Case, floats

MANY = np.zeros(20_000, np.float32)


@pytest.mark.parametrize(
    ("case", "mean", "deviation"),
    [
        (Case("RandomNormal", shape=MANY.shape, mean=2.0, scale=3.0, seed=1.0), 2, 3),
        (Case("RandomNormalLike", MANY, seed=1.5), 0, 1),
        (Case("RandomUniform", shape=MANY.shape, low=2.0, high=5.0, seed=1.0), 3.5, 0.75**0.5),
        (Case("RandomUniformLike", MANY, seed=-1.0), 0.5, 12**-0.5),
        (Case("Bernoulli", MANY + 0.2, seed=1.0), 0.2, 0.4),
        (Case("Multinomial", np.log(floats([1, 1e-30, 4])), sample_size=MANY.size, seed=1.0), 1.6, 0.8),
    ],
    ids=str,
)
def test_a_seed_repeats_a_sample_of_the_right_distribution(case, mean, deviation):
    [y] = case.run()
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=4 * deviation / MANY.size**0.5)
    np.testing.assert_array_equal(case.run()[0], y)


def test_without_a_seed_each_run_differs():
    rep = sonnx_q.prepare(Case("RandomNormal", shape=[8]).model()[0])
    assert not np.array_equal(rep.run([])[0], rep.run([])[0])


def test_rounding_never_reaches_the_upper_bound():
    [y] = Case("RandomUniform", shape=MANY.shape, dtype=TensorProto.FLOAT16, seed=0.0).run()
    assert y.dtype == np.float16
    assert y.max() < 1
