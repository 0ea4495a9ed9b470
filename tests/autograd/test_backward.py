import weakref

import numpy as np
import pytest

from sonnx_q import InputError, UnsupportedError, autograd, opt, tensor
from sonnx_q.eager.tensor import call
from sonnx_q.tensor import Tensor
from tests.training import fresh_mode as fresh_mode
from tests.training import parameter


@pytest.fixture
def w():
    autograd.training = True
    return parameter(np.float32([1, 2]))


def test_each_parameter_comes_once_with_the_sum_of_its_uses(w):
    frozen = Tensor(data=w, requires_grad=False, stores_grad=True)
    [(found, gradient)] = autograd.backward(tensor.sum(w * w + w * frozen + w.detach()), 2)
    assert found is w
    assert gradient.data.tolist() == [6, 12]


def test_depth_is_no_limit(w):
    y = w
    for _ in range(3000):
        y = y + w
    assert autograd.gradients(tensor.sum(y))[id(w)].data.tolist() == [3001, 3001]


@pytest.mark.parametrize("dtype", [tensor.float16, tensor.bfloat16])
def test_narrow_gradients_are_summed_in_float32(w, dtype):
    w.to_type(dtype)
    gradient = autograd.gradients(tensor.sum(autograd.expand(w, (4096, 2)) * 1))[id(w)]
    assert gradient.dtype == dtype
    assert gradient.data.tolist() == [4096, 4096]


@pytest.mark.parametrize("training", [False, True])
def test_activations_are_kept_only_from_a_training_pass_until_backward(w, training):
    autograd.training = training
    hidden = w * 2
    activation, loss = weakref.ref(hidden.data), tensor.sum(hidden * hidden)
    del hidden
    assert (activation() is not None) == training
    if training:
        autograd.gradients(loss)
    assert activation() is None
    with pytest.raises(InputError, match=r"set autograd\.training = True"):
        autograd.gradients(loss)


def test_no_record(w):
    with autograd.no_record():
        y = tensor.sum(w * w)
    with pytest.raises(InputError, match="has no record"):
        autograd.backward(y)


def test_many_elements_need_dy(w):
    with pytest.raises(InputError, match="one element, or `dy`"):
        autograd.backward(w * w)


def test_a_missing_gradient_is_named_and_nothing_is_updated(w):
    later = parameter(np.float32([3]))
    pooled = call("MaxRoiPool", w.reshape([1, 1, 1, 2]), np.zeros((1, 5), np.float32), pooled_shape=(1, 1))
    with pytest.raises(UnsupportedError, match="MaxRoiPool has no gradient"):
        opt.SGD()(tensor.sum(pooled * later))
    assert later.data.tolist() == [3]


def test_sizes_and_positions_need_no_gradient(w):
    y = w * autograd.shape(w) * call("ArgMax", w) * (w > 1)
    assert autograd.gradients(tensor.sum(y))[id(w)].data.tolist() == [0, 2]
