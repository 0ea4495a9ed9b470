import numpy as np
import pytest

import sonnx_q
from sonnx_q import InputError, UnsupportedError, autograd, tensor
from tests.training import check_gradients, noise, parameter
from tests.training import fresh_mode as fresh_mode


class Polar(autograd.Operator):
    def forward(self, radius, angle):
        self.radius, self.cos, self.sin = radius, np.cos(angle), np.sin(angle)
        angle[...] = 0  # its own copy
        return radius * self.cos, radius * self.sin

    def backward(self, dx, dy):
        return dx * self.cos + dy * self.sin, self.radius * (dy * self.cos - dx * self.sin)


def test_it_trains_with_a_result_unused_and_the_instance_called_twice():
    radius, angle, polar = parameter(noise(3).data), parameter(noise(3).data), Polar(name="polar")
    np.testing.assert_allclose(polar(radius, angle)[1].data, radius.data * np.sin(angle.data))
    check_gradients(lambda: polar(*polar(radius, angle))[0] * radius, [radius, angle])


def test_export_names_it():
    x = noise(3)
    with pytest.raises(UnsupportedError, match="Polar has its own forward"):
        sonnx_q.to_onnx([x], [Polar()(x, x)[0] + 1])


@pytest.mark.parametrize(
    ("gradients", "message"),
    [(lambda dx: dx, "gave 1 gradients"), (lambda dx: (dx[:1], None), r"shape \(1,\) for an input of shape")],
)
def test_wrong_gradients_are_refused(gradients, message):
    autograd.training = True
    wrong, w = (
        type("Wrong", (Polar,), {"backward": lambda self, dx, dy: gradients(dx)}),
        parameter(noise(3).data),
    )
    with pytest.raises(InputError, match=f"Wrong.backward .*{message}"):
        autograd.backward(tensor.sum(wrong()(w, w)[0]))


def test_a_list_is_several_results():
    halves = type("Halves", (autograd.Operator,), {"forward": lambda self, x: np.split(x, 2)})
    assert [y.shape for y in halves()(noise(6))] == [(3,), (3,)]


def test_a_backward_on_top_of_a_built_in_forward_is_not_ignored():
    with pytest.raises(UnsupportedError, match="Guided has no forward on arrays"):
        type("Guided", (autograd.ReLU,), {"backward": lambda self, dy: dy})()(noise(2))
