"""Activation functions."""

from typing import Any

import numpy as np

from sonnx_q.formats.dtypes import Array
from sonnx_q.kernels.formulas import Term, fused
from sonnx_q.ops.arguments import check_broadcasts, check_choice, check_one_type
from sonnx_q.ops.elementwise import unary, unbroadcast
from sonnx_q.ops.erf import erf
from sonnx_q.ops.registry import Gradients, operator

_GELU_CUBIC = 0.044715
_GELU_SLOPE = (2 / np.pi) ** 0.5


def logistic(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _mish_slope(x: Array, y: Array) -> Array:
    gate = np.tanh(_softplus(x))
    return gate + x * (1 - gate * gate) * logistic(x)


unary("Relu", lambda x: np.maximum(x, 0), lambda x, y: y > 0)
unary("Sigmoid", logistic, lambda x, y: y * (1 - y))
unary("Softplus", _softplus, lambda x, y: logistic(x))
unary("Softsign", lambda x: x / (1 + np.abs(x)), lambda x, y: (1 + np.abs(x)) ** -2)
unary("Mish", lambda x: x * np.tanh(_softplus(x)), _mish_slope)
unary(
    "HardSwish",
    lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    lambda x, y: np.where(np.abs(x) < 3, x / 3 + 0.5, x > 0),
)


@fused
def _leaky(x: Array, alpha: float) -> Array:
    return np.where(x < 0, alpha * x, x)


@fused
def _leaky_gradient(dy: Array, x: Array, alpha: float) -> Array:
    return np.where(x > 0, dy, alpha * dy)


@operator("LeakyRelu", widen=True)
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return _leaky(x, alpha)


@leaky_relu.gradient
def _(dy: Array, y: Array, x: Array, *, alpha: float) -> Gradients:
    return [_leaky_gradient(dy, x, alpha)]


@operator("PRelu", widen=True)
def prelu(x: Array, slope: Array) -> Array:
    check_one_type(x, slope)
    check_broadcasts("slope", slope, x.shape)
    return np.where(x < 0, slope * x, x)


@prelu.gradient
def _(dy: Array, y: Array, x: Array, slope: Array) -> Gradients:
    return [lambda: np.where(x > 0, dy, slope * dy), lambda: unbroadcast(dy * np.minimum(x, 0), slope.shape)]


@operator("ThresholdedRelu", widen=True)
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@thresholded_relu.gradient
def _(dy: Array, y: Array, x: Array, *, alpha: float) -> Gradients:
    return [dy * (x > alpha)]


@operator("Elu", widen=True)
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@elu.gradient
def _(dy: Array, y: Array, x: Array, *, alpha: float) -> Gradients:
    return [np.where(x > 0, dy, dy * (y + alpha))]


@operator("Selu", widen=True)
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return gamma * elu(x, alpha=alpha)


@selu.gradient
def _(dy: Array, y: Array, x: Array, *, alpha: float, gamma: float) -> Gradients:
    return [dy * np.where(x > 0, gamma, y + gamma * alpha)]


@operator("Celu", widen=True)
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


@celu.gradient
def _(dy: Array, y: Array, x: Array, *, alpha: float) -> Gradients:
    return [np.where(x > 0, dy, dy * (y / alpha + 1))]


@operator("HardSigmoid", widen=True)
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


@hard_sigmoid.gradient
def _(dy: Array, y: Array, x: Array, *, alpha: float, beta: float) -> Gradients:
    return [alpha * dy * ((y > 0) & (y < 1))]


@operator("Shrink", widen=True)
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype, copy=False)


@shrink.gradient
def _(dy: Array, y: Array, x: Array, *, bias: float, lambd: float) -> Gradients:
    return [dy * (np.abs(x) > lambd)]


@fused
def _swish(x: Array, alpha: float) -> Array:
    return x / (1 + np.exp(-alpha * x))


@fused
def _swish_gradient(dy: Array, y: Array, x: Array, alpha: float) -> Array:
    gate = logistic(alpha * x)
    return dy * (gate + alpha * y * (1 - gate))


@operator("Swish", widen=True)
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return _swish(x, alpha)


@swish.gradient
def _(dy: Array, y: Array, x: Array, *, alpha: float) -> Gradients:
    return [_swish_gradient(dy, y, x, alpha)]


def _gelu_gate(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        gate = np.tanh(x * (_GELU_SLOPE + _GELU_SLOPE * _GELU_CUBIC * x * x))
    else:
        gate = erf(x * 0.5**0.5)
    return (gate + 1) * 0.5


@fused
def _gelu(x: Array | Term, approximate: str) -> Any:
    if isinstance(x, Term):
        return Term("gelu_tanh" if approximate == "tanh" else "gelu", x)
    return x * _gelu_gate(x, approximate)


@fused
def _gelu_gradient(dy: Array, x: Any, approximate: str) -> Array:
    if isinstance(x, Term) and approximate != "tanh":
        return dy * Term("gelu_slope", x)
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        density = gate * (1 - gate) * (2 * _GELU_SLOPE + 6 * _GELU_SLOPE * _GELU_CUBIC * x * x)
    else:
        density = np.exp(-0.5 * x * x) * (_GELU_SLOPE / 2)
    return dy * (gate + x * density)


@operator("Gelu", widen=True)
def gelu(x: Array, *, approximate: str = "none") -> Array:
    check_choice("approximate", approximate, ("none", "tanh"))
    return _gelu(x, approximate)


@gelu.gradient
def _(dy: Array, y: Array, x: Array, *, approximate: str) -> Gradients:
    return [_gelu_gradient(dy, x, approximate)]
