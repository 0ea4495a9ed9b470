import numpy as np
import pytest

from sonnx_q import InputError, initializer
from sonnx_q.tensor import Tensor
from tests.training import fresh_mode as fresh_mode


@pytest.mark.parametrize(("shape", "fan_in", "fan_out"), [((100, 300), 100, 300), ((80, 40, 3, 3), 360, 720)])
@pytest.mark.parametrize("distribution", ["normal", "uniform"])
@pytest.mark.parametrize("author", ["lecun", "he", "glorot"])
def test_variances_are_those_of_the_papers(author, distribution, shape, fan_in, fan_out):
    variance = {"lecun": 1 / fan_in, "he": 2 / fan_in, "glorot": 2 / (fan_in + fan_out)}[author]
    getattr(initializer, f"{author}_{distribution}")(w := Tensor(shape))
    assert np.mean(w.data**2) == pytest.approx(variance, rel=0.03)
    assert (np.abs(w.data).max() < 1.74 * variance**0.5) == (distribution == "uniform")


def test_given_fans():
    initializer.gaussian(w := Tensor((200, 200)), 10, 30)
    assert w.data.var() == pytest.approx(0.1, rel=0.03)
    with pytest.raises(InputError, match="must be positive"):
        initializer.gaussian(w)


def test_matrices():
    initializer.orthogonal(w := Tensor((3, 5)), gain=2)
    np.testing.assert_allclose(w.data @ w.data.T, 4 * np.eye(3), atol=1e-5)
    initializer.eye(w)
    np.testing.assert_array_equal(w.data, np.eye(3, 5))
    with pytest.raises(InputError, match="expected a matrix"):
        initializer.eye(Tensor((3,)))
