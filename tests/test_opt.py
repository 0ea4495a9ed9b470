import numpy as np
import pytest

from sonnx_q import InputError, autograd, opt, tensor
from tests.training import fresh_mode as fresh_mode
from tests.training import noise, parameter


def sgd(g, s, t):
    s["m"] = 0.5 * s["m"] + 0.75 * g
    return 0.1 * s["m"]


def nesterov(g, s, t):
    s["m"] = 0.5 * s["m"] + g
    return 0.1 * (g + 0.5 * s["m"])


def rms_prop(g, s, t):
    s["v"] = 0.9 * s["v"] + 0.1 * g**2
    return 0.1 * g / np.sqrt(s["v"] + 0.01)


def ada_grad(g, s, t):
    s["v"] += g**2
    return 0.1 * g / np.sqrt(s["v"] + 0.01)


def adam(g, s, t):
    s["m"], s["v"] = 0.9 * s["m"] + 0.1 * g, 0.999 * s["v"] + 0.001 * g**2
    return 0.1 * s["m"] / (1 - 0.9 ** (t + 1)) / (np.sqrt(s["v"] / (1 - 0.999 ** (t + 1))) + 0.01)


RULES = [
    (
        lambda **o: opt.SGD(opt.ExponentialDecay(0.1, 2, 0.5, True), **o),
        lambda g, s, t: 0.1 * 0.5 ** (t // 2) * g,
    ),
    (lambda **o: opt.SGD(0.1, 0.5, 0.25, **o), sgd),
    (lambda **o: opt.SGD(0.1, 0.5, nesterov=True, **o), nesterov),
    (lambda **o: opt.RMSProp(epsilon=0.01, **o), rms_prop),
    (lambda **o: opt.AdaGrad(epsilon=0.01, **o), ada_grad),
    (lambda **o: opt.Adam(epsilon=0.01, **o), adam),
]


@pytest.mark.parametrize("shape", [(), (20, 21), (300, 301)], ids=["scalar", "in NumPy", "in a kernel"])
@pytest.mark.parametrize(("make", "rule"), RULES)
def test_updates_follow_the_formula_across_a_restart(make, rule, shape):
    autograd.training = True
    w, optimizer = parameter(noise(*shape)), make(weight_decay=0.125)
    expected, state = w.data.astype(np.float64), {"m": 0, "v": 0}
    for step in range(4):
        optimizer(tensor.sum(w * w))
        expected -= rule(2.125 * expected, state, step)
        saved, optimizer = optimizer.get_states(), make(weight_decay=0.125)
        optimizer.set_states(saved)
    np.testing.assert_allclose(w.data, expected, atol=1e-6)


def test_parameters_of_one_name_keep_their_own_state():
    a, b, optimizer = parameter([0.0]), parameter([0.0]), opt.SGD(1, momentum=0.5)
    for _ in range(2):
        optimizer.apply("W", a, tensor.ones((1,)))
        optimizer.apply("W", b, tensor.zeros((1,)))
    assert (float(a), float(b)) == (-2.5, 0)


def test_bad_settings():
    with pytest.raises(InputError, match="lr is -1"):
        opt.Adam(-1)
    with pytest.raises(InputError, match="needs a momentum"):
        opt.SGD(nesterov=True)
    with pytest.raises(InputError, match=r"its gradient \(2,\)"):
        opt.SGD().update(parameter([0.0]), tensor.ones((2,)))
    with pytest.raises(InputError, match="clip_norm is 0"):
        opt.SGD(clip_norm=0)
    with pytest.raises(InputError, match=r"accumulate is 1\.5"):
        opt.AdamW(accumulate=1.5)
    with pytest.raises(InputError, match="decay_steps is 0"):
        opt.CosineDecay(1, 0)
    with pytest.raises(InputError, match="call update"):
        opt.SGD(accumulate=2).apply("W", parameter([0.0]), tensor.ones((1,)))


def test_adamw_decays_apart_from_the_averages():
    autograd.training = True
    w, optimizer = parameter(noise(5)), opt.AdamW(0.1, epsilon=0.01, weight_decay=0.5)
    expected, state = w.data.astype(np.float64), {"m": 0, "v": 0}
    for step in range(4):
        optimizer(tensor.sum(w * w))
        expected = expected * (1 - 0.1 * 0.5) - adam(2 * expected, state, step)
    np.testing.assert_allclose(w.data, expected, atol=1e-6)


def test_a_warm_up_leads_into_a_cosine():
    schedule = opt.WarmUp(opt.CosineDecay(10, 3, final_value=2), 2)
    assert [float(schedule(step)) for step in range(7)] == [5, 10, 10, 8, 4, 2, 2]
    assert [float(opt.WarmUp(3, steps)(0)) for steps in (0, 3)] == [3, 1]


@pytest.mark.parametrize(("make", "rule"), RULES)
def test_the_mean_of_accumulated_gradients_is_clipped_by_its_joint_norm(make, rule):
    autograd.training = True
    a, b, optimizer = parameter([1.0, 2.0]), parameter(3.0), make(clip_norm=2, accumulate=2)
    expected, state = np.array([1.0, 2.0, 3.0]), {"m": 0, "v": 0}
    for step, size in enumerate([4, 0.1, 8]):
        optimizer(tensor.sum(a * a) * size)
        np.testing.assert_allclose([*a.data, b.data], expected, atol=1e-6)
        saved, optimizer = optimizer.get_states(), make(clip_norm=2, accumulate=2)
        optimizer.set_states(saved)
        for x, gradient in sorted(autograd.backward((tensor.sum(a) + b) * size), key=lambda p: p[0] is b):
            optimizer.update(x, gradient)
        optimizer.step()
        mean = size * (2 * expected * [1, 1, 0] + 1) / 2
        assert optimizer.gradient_norm == pytest.approx(np.linalg.norm(mean))
        expected -= rule(mean * min(1, 2 / np.linalg.norm(mean)), state, step)
    np.testing.assert_allclose([*a.data, b.data], expected, atol=1e-6)
    assert int(optimizer.step_counter) == 3


def test_clipping_refuses_a_gradient_that_is_not_finite():
    autograd.training = True
    a, b = parameter([1.0]), tensor.Tensor(data=[0.0], stores_grad=True, name="b")
    with pytest.raises(InputError, match="gradient of 'b' is NaN or infinite"):
        opt.SGD(clip_norm=1)(a + autograd.log(b))
    assert (float(a), float(b)) == (1, 0)


def test_a_momentum_may_start_from_zero():
    w, autograd.training = parameter([0.0]), True
    optimizer = opt.SGD(1, momentum=opt.CosineDecay(0, 1, final_value=0.5))
    for _ in range(2):
        optimizer(autograd.reduce_sum(w))
    assert w.data.tolist() == [-1 - 1.5]


@pytest.mark.parametrize(
    "make",
    [
        lambda: opt.ExponentialDecay(-1, 1, 0.5),
        lambda: opt.ExponentialDecay(1, 0, 0.5),
        lambda: opt.Adam(beta_1=1),
    ],
)
def test_settings_that_cannot_train_are_refused_at_once(make):
    with pytest.raises(InputError):
        make()
