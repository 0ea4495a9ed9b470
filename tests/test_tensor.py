import copy
import operator
import pickle

import numpy as np
import pytest

from sonnx_q import InputError, UnsupportedError, autograd, device, tensor
from sonnx_q.tensor import Tensor
from tests.training import check_file, exported, noise, parameter
from tests.training import fresh_mode as fresh_mode

A = np.array([[1.5, -2, 3], [4, 0.5, -6]], np.float32)
OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "lt", "le", "gt", "ge", "eq", "ne"]


def test_values_are_copied_in_and_out():
    source = A.copy()
    tensors = Tensor(data=source), tensor.from_numpy(source), Tensor((6,)).copy_from_numpy(source)
    source[...] = 0
    for x in tensors:
        tensor.to_numpy(x)[...] = 0
        np.testing.assert_array_equal(x.data.ravel(), A.ravel())


def test_types():
    assert Tensor((2,)).dtype == tensor.from_numpy(np.zeros(2)).dtype == tensor.float32 == 0
    assert tensor.from_numpy(np.arange(3)).dtype == tensor.int32
    assert Tensor(data=np.arange(3)).dtype == tensor.int64
    assert Tensor(data=np.arange(3, dtype=np.int32), dtype=tensor.float32).data.tolist() == [0, 1, 2]
    assert Tensor(data=A).as_type(tensor.float16).data.dtype == np.float16
    assert Tensor(data=A).as_type("int").dtype == tensor.int32


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: tensor.from_numpy(np.array([2**40])), "int32 cannot hold"),
        (lambda: Tensor((2,)).copy_from_numpy(A), r"cannot copy shape \(2, 3\)"),
        (lambda: Tensor(A), "not a shape"),
        (lambda: Tensor((2,), dtype=17), "not a type"),
        (lambda: Tensor((2,), "cuda"), "not a device"),
        (lambda: Tensor(data="text"), "not str"),
        (lambda: Tensor(data=A) + Tensor((4,)), "Add cannot take|broadcast"),
        (lambda: Tensor(data=A)[0, 0, 0], "too many indices"),
        (lambda: Tensor(data=A)[[0], [1]], "only with slices"),
        (lambda: Tensor(data=A)[0.5], "whole numbers"),
    ],
)
def test_bad_arguments(action, message):
    with pytest.raises(InputError, match=message):
        action()


def test_asking_for_a_gpu_says_what_to_call():
    with pytest.raises(UnsupportedError, match="get_default_device"):
        device.create_cuda_gpu_on(0)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("other", [3, 0.5, A[::-1]], ids=["int", "float", "array"])
def test_python_operators_follow_numpy_and_are_exported(name, other):
    function, x = getattr(operator, name), Tensor(data=A)
    outputs = [function(x, other), function(other, x)]
    for y, expected in zip(outputs, (function(A, other), function(other, A)), strict=True):
        np.testing.assert_allclose(y.data, expected.astype(np.float32), strict=True)
    check_file(exported([x], outputs), [x], outputs)


def test_integers_meet_floats():
    whole = tensor.from_numpy(np.array([7, -7]))
    assert (whole * 0.5).data.tolist() == (whole / 2).data.tolist() == [3.5, -3.5]
    assert (whole // 2).data.tolist() == [3, -4]
    assert (whole + 1).dtype == tensor.int32
    assert (whole + Tensor((2,), dtype=tensor.float16)).dtype == tensor.float16


@pytest.mark.parametrize(
    "key",
    [
        1,
        -1,
        np.s_[:, 1],
        np.s_[::-1],
        np.s_[..., 1:3],
        np.s_[None, 0, :, None],
        np.s_[1, ::2, -1],
        np.s_[:, [2, 0]],
        ...,
    ],
    ids=str,
)
def test_indexing_follows_numpy(key):
    x = noise(2, 3, 4)
    np.testing.assert_array_equal(x[key].data, x.data[key], strict=True)
    check_file(exported([x], [y := x[key]]), [x], [y])


def test_functions():
    x = Tensor(data=A)
    assert tensor.sum(x).data.tolist() == [1]
    assert tensor.sum(x, 0).data.tolist() == [5.5, -1.5, -3]
    assert tensor.average(x) == pytest.approx(1 / 6)
    assert tensor.concatenate([x, x], 1).shape == (2, 6)
    np.testing.assert_allclose(tensor.softmax(x).data, np.exp(A) / np.exp(A).sum(1, keepdims=True), 1e-6)
    np.testing.assert_allclose(tensor.mult(x, x.T(), tensor.ones((2, 2)), 2, 3).data, 2 * A @ A.T + 3)
    np.testing.assert_allclose(tensor.einsum("ij,ij->i", x, x).data, (A * A).sum(1))
    assert tensor.axpy(2, x, tensor.zeros_like(x)).data.tolist() == (2 * A).tolist()


def test_random_fills_follow_the_seed():
    draws = []
    for _ in range(2):
        device.get_default_device().SetRandSeed(5)
        x = Tensor((4000,))
        draws.append([x.gaussian(3, 2).data, x.uniform(1, 2).data, x.bernoulli(0.25).data])
    np.testing.assert_array_equal(*draws)
    np.testing.assert_allclose([x.mean() for x in draws[0]], [3, 1.5, 0.25], 0.1)
    assert draws[0][0].std() == pytest.approx(2, rel=0.1)


def test_updates_in_place_change_nothing_that_was_saved():
    autograd.training = True
    x, w = Tensor(data=A), parameter(A)
    y, view = tensor.sum(x * w), x.reshape([6])
    x.set_value(0)
    w -= 1
    assert w.creator is None
    assert view.data.tolist() == A.ravel().tolist()
    assert autograd.gradients(y)[id(w)].data.tolist() == A.tolist()


def test_adding_into_an_intermediate_value_is_recorded():
    autograd.training = True
    w = parameter(A)
    y = w * 2
    y += w
    assert (autograd.gradients(tensor.sum(y))[id(w)].data == 3).all()


def test_copies_are_leaves():
    y = noise(2) * 2
    for duplicate in (y.clone(), copy.deepcopy(y), pickle.loads(pickle.dumps(y))):
        assert duplicate.creator is None
        assert duplicate.data.tolist() == y.data.tolist()


@pytest.mark.parametrize(("repeats", "axis"), [(2, None), (3, 0), (0, 1), ([2, 0, 1], -1)])
def test_repeat(repeats, axis):
    y = tensor.repeat(Tensor(data=A), repeats, axis)
    np.testing.assert_array_equal(y.data, A.repeat(repeats, axis), strict=True)


def test_a_repeated_axis_may_be_dynamic():
    x, other = noise(2, 3), noise(5, 3)
    check_file(exported([x], [x.repeat(2, 0)], dynamic_axes={x: [0]}), [other], [other.repeat(2, 0)])


@pytest.mark.parametrize("axes", [0, 1, 2, ([0, -1], [2, 0]), (1, 1)])
def test_tensordot(axes):
    a, b = noise(2, 3, 3), noise(3, 3, 2)
    np.testing.assert_allclose(
        tensor.tensordot(a, b, axes).data, np.tensordot(a.data, b.data, axes), 1e-5, 1e-6
    )


@pytest.mark.parametrize("name", ["add", "mult", "div"])
def test_rows_and_columns_in_place(name):
    combine, x = {"add": np.add, "mult": np.multiply, "div": np.divide}[name], Tensor(data=A)
    getattr(x, f"{name}_row")(Tensor(data=A[0]))
    getattr(x, f"{name}_column")(Tensor(data=A[:, 0]))
    np.testing.assert_array_equal(x.data, combine(combine(A, A[0]), A[:, :1]))


def test_helpers_that_write_into_a_tensor():
    x, out = Tensor(data=A), Tensor((2, 3))
    assert tensor.add(x, 1, out) is tensor.add_row(2, tensor.sum_rows(x), 3, out) is out
    np.testing.assert_array_equal(out.data, 2 * A.sum(0) + 3 * (A + 1))
    tensor.add_column(2, tensor.sum_columns(x), 0, out)
    tensor.copy_data_to_from(out, x.T(), 2, dst_offset=2, src_offset=1)
    assert out.data.tolist() == [[5, 5, 4], [-2, -3, -3]]
    np.testing.assert_array_equal(tensor.pow(x, 2, out=out).data, A * A)
    out.reset_like(tensor.from_numpy(np.arange(2)))
    assert (out.shape, out.dtype, out.is_empty(), Tensor().is_empty()) == ((2,), tensor.int32, False, True)
    assert (x.T().is_transpose(), x.T().contiguous().is_transpose()) == (True, False)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: x.repeat([1, 2], 1), "cannot be repeated"),
        (lambda x: x.repeat(-1), "cannot be repeated"),
        (lambda x: x.add_row(x[:, 0]), "no row of a matrix"),
        (lambda x: tensor.add_column(1, x[0], 0, x), "no column of a matrix"),
        (lambda x: tensor.tensordot(x, x, 1), "cannot be summed"),
        (lambda x: tensor.tensordot(x, x, ([0, 0], [0, 0])), "cannot be summed"),
        (lambda x: tensor.copy_data_to_from(x, x, 4, 3), "dst has 6 elements"),
    ],
)
def test_a_refused_helper_changes_nothing(action, message):
    x = Tensor(data=A)
    with pytest.raises(InputError, match=message):
        action(x)
    np.testing.assert_array_equal(x.data, A)


def test_a_comparison_is_not_taken_for_indices():
    x = Tensor(data=[5.0, -6.0, 7.0])
    with pytest.raises(InputError, match="mask"):
        x[x > 0]
    assert x[Tensor(data=[2.0, 0.0, 1.0])].data.tolist() == [7, 5, -6]
