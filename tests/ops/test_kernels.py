"""The kernels that definitions dispatch to, against those definitions in float64."""

import gc
import math
import weakref

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sonnx_q.eager.record import tuple_length
from sonnx_q.kernels import machine
from sonnx_q.kernels.dispatch import dispatch_threshold
from sonnx_q.kernels.formulas import fused
from sonnx_q.ops import activations, channels, correlation, dispatch
from sonnx_q.ops.registry import find
from sonnx_q.ops.windows import windows_over
from tests.ops.cases import Case, gradients_of, normal, table
from tests.ops.test_gradients import CASES

pytestmark = pytest.mark.usefixtures("isa")


@pytest.fixture
def threads_asked(monkeypatch):
    """Of each step that is run."""
    asked, setup_of = [], machine.Setup.of
    monkeypatch.setattr(machine.Setup, "of", lambda threads: asked.append(threads) or setup_of(threads))
    return asked


def doubles(*values):
    return [x.astype(np.float64) if getattr(x, "dtype", None) == np.float32 else x for x in values]


def assert_close(actual, expected, error=3e-6):
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(actual, expected, 0, error * np.abs(expected).max(initial=1))


def both_ways(case):
    op = find(case.op_type)
    ys = op.compute(case.inputs, case.attributes, max(case.outputs, tuple_length(op) or 0))
    dys = [normal(*y.shape, seed=5) if i < case.outputs else None for i, y in enumerate(ys)]
    return [*ys, *gradients_of(op, case.inputs, case.attributes, ys, dys)]


@table(*CASES)
def test_dispatch_changes_no_value_or_gradient(case):
    with dispatch_threshold(0):
        dispatched = both_ways(case)
    for actual, expected in zip(dispatched, both_ways(case), strict=True):
        if expected is not None:
            np.testing.assert_allclose(actual, expected, 2e-5, 2e-5, strict=True)


def check_convolution(x, w, group, **placing):
    placed = windows_over(x.shape[2:], w.shape[2:], **placing)
    dy = normal(len(x), len(w), *placed.counts, seed=1)
    for name, *operands in ("correlate", x, w), ("filter_gradient", x, dy), ("input_gradient", dy, w):
        expected = getattr(correlation, name)(*doubles(*operands), placed, group)
        assert_close(getattr(dispatch, name)(*operands, placed, group), expected)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=80)
@given(st.data())
def test_convolutions_of_any_geometry(data):
    rank = data.draw(st.integers(1, 3))

    def sizes(least, most, count=rank):
        return data.draw(st.tuples(*[st.integers(least, most)] * count))

    group, inputs, outputs = data.draw(
        st.sampled_from([(1, 3, 5), (1, 33, 17), (2, 9, 1), (3, 1, 2), (19, 1, 1), (1, 1, 1)])
    )
    x = normal(2, *sizes(5, 8), group * inputs)
    x = np.moveaxis(x, -1, 1).copy(data.draw(st.sampled_from("CK")))
    placing = {"strides": sizes(1, 3), "dilations": sizes(1, 2), "pads": sizes(0, 3, 2 * rank)}
    check_convolution(x, normal(group * outputs, inputs, *sizes(1, 3)), group, **placing)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "group"),
    [
        ((3, 5, 40, 31), (7, 5, 3, 3), 1),
        ((1, 150, 19, 17), (200, 75, 3, 3), 2),
        ((3, 35, 40, 31), (35, 1, 3, 3), 35),
        ((3, 17, 11, 10), (70, 17, 3, 3), 1),
        ((2, 33, 20, 9), (34, 33, 5, 1), 1),
    ],
)
def test_convolutions_of_several_parts_blocks_and_chunks(x_shape, w_shape, group):
    check_convolution(normal(*x_shape), normal(*w_shape), group, pads=(1, 1, 1, 1))


def test_a_nan_reaches_only_the_windows_that_hold_it():
    x, w = normal(1, 16, 24, 24), normal(16, 16, 3, 3)
    x[0, 3, 9, 9] = np.nan
    y = dispatch.correlate(x, w, windows_over((24, 24), (3, 3)), 1)
    assert np.isnan(y[..., 7:10, 7:10]).all()
    assert np.isnan(y).sum() == 16 * 9


def test_the_number_of_threads_changes_no_bit(monkeypatch, threads_asked):
    case = Case("Conv", normal(4, 16, 40, 40), normal(48, 16, 3, 3), normal(48))
    results = []
    for threads in ("1", "3"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        results.append(both_ways(case))
    assert threads_asked == [1] * 4 + [3] * 4
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("rows", [2, 130, 1100])
def test_products(rows):
    a, b, c = normal(rows, 37), normal(21, 37).T, normal(rows, 101)
    assert_close(dispatch.product(a, b), np.matmul(*doubles(a, b)))
    assert_close(dispatch.product(c.T, a), np.matmul(*doubles(c.T, a)))
    assert_close(dispatch.product(a, b, c[0, :21]), np.matmul(*doubles(a, b)) + c[0, :21])
    assert_close(dispatch.summed_over_rows(a, c), np.matmul(*doubles(a.T, c)))


@pytest.mark.parametrize("shape", [(3, 5), (7, 50, 33), (1100, 64)])
@pytest.mark.parametrize("op_type", ["LayerNormalization", "RMSNormalization"])
def test_norms(op_type, shape, threads_asked):
    inputs = [normal(*shape) + 3, normal(shape[-1]), normal(shape[-1], seed=1)][: 2 + ("Layer" in op_type)]
    with dispatch_threshold(0):
        dispatched = both_ways(Case(op_type, *inputs))
    assert len(threads_asked) == 2
    for actual, expected in zip(dispatched, both_ways(Case(op_type, *doubles(*inputs))), strict=True):
        assert_close(actual, expected)


def test_log_softmax_keeps_near_certain_classes_ties_and_special_values(threads_asked):
    x = normal(6, 37)
    x[0, 3], x[1, 4:7], x[2, 5], x[3, 9], x[4, 1] = 40, 9, -np.inf, np.nan, np.inf
    with dispatch_threshold(0):
        [y] = find("LogSoftmax").compute([x], {})
    assert len(threads_asked) == 1
    np.testing.assert_allclose(y, find("LogSoftmax").compute(doubles(x), {})[0], 5e-6)


def test_a_maximum_pool_gives_ties_and_nans_to_the_first():
    x = np.rint(normal(2, 19, 7, 8))
    x[0, :, 2:4, 3] = np.nan
    x[1, :, :2, :2] = -np.inf
    placing = {"kernel_shape": (3, 2), "strides": (2, 1), "pads": (1, 1, 1, 0), "ceil_mode": 1}
    y, indices = find("MaxPool").compute([x], placing, 2)
    dy, placed = np.rint(9 * normal(*y.shape)), windows_over(x.shape[2:], **placing)
    np.testing.assert_array_equal(dispatch.max_pool(x, placed), y)
    expected = np.bincount(indices.ravel(), dy.ravel(), x.size).reshape(x.shape)
    np.testing.assert_array_equal(dispatch.max_pool_gradient(dy, y, x, placed), expected)


@pytest.mark.parametrize("shape", [(9, 3, 70, 70), (50, 37, 9, 9), (300, 531)])
def test_moments_survive_a_large_mean(shape, threads_asked):
    x, z = 1000 + normal(*shape), normal(*shape) + normal(*shape, seed=1)
    a, b = (np.moveaxis(each, 1, 0).reshape(shape[1], -1) for each in doubles(x, z))
    expected = [a.mean(1), b.mean(1), a.var(1), (a * b).mean(1) - a.mean(1) * b.mean(1)]
    for actual, wanted in zip(channels.channel_moments(x, z), expected, strict=True):
        assert_close(actual, wanted, 1e-5)
    assert len(threads_asked) == 1


def test_a_formula_is_one_step_that_keeps_the_layout(threads_asked):
    def formula(x, row, slope):
        inner = np.clip(x - row, -1, 2)
        return np.where(x >= 0, inner * inner, slope / np.exp(inner))

    x, row = normal(300, 400).T, normal(300)
    y = fused(formula)(x, row, 0.25)
    assert_close(y, formula(*doubles(x, row), 0.25))
    assert (y.strides, len(threads_asked)) == (x.strides, 1)


def test_what_no_kernel_takes_is_left_to_numpy(threads_asked):
    x = normal(300, 400)
    np.testing.assert_array_equal(fused(lambda x: np.arctan(x) + 1)(x), np.arctan(x) + 1)
    assert fused(np.exp)(x.astype(np.float64)).dtype == np.float64
    with dispatch_threshold(np.inf):
        fused(np.exp)(x)
    assert not threads_asked
    with pytest.raises(ValueError, match="broadcast"):
        fused(np.add)(x, x.T)


def test_a_formula_leaves_no_operand_to_the_garbage_collector():
    x = normal(300, 400)
    alive = weakref.ref(x)
    gc.disable()
    try:
        fused(lambda x: x * x + 1)(x)
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_gelu_and_its_slope():
    x, op = normal(300, 400) * 3, find("Gelu")
    wide = x.astype(float)
    gate = (1 + np.vectorize(math.erf)(wide / 2**0.5)) / 2
    assert_close(op(x), wide * gate)
    slope = gate + wide * np.exp(-wide * wide / 2) / (2 * np.pi) ** 0.5
    assert_close(activations._gelu_gradient(np.ones_like(x), x, "none"), slope)


def test_a_formula_with_several_results_takes_one_pass(threads_asked):
    def formula(x, z, share):
        mean = share * x + (1 - share) * z
        return mean, mean * mean, x - mean

    x, z = normal(300, 400).T, normal(400, 300, seed=1)
    for actual, expected in zip(fused(formula)(x, z, 0.25), formula(x, z, 0.25), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    assert len(threads_asked) == 1
