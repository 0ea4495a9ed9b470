"""Arithmetic, logic and activations. Truth values are 0.0 and 1.0, as in SINGA."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sonnx_q.eager.tensor import Tensor, alike, as_tensor, call, python_operator
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32


def _named(function: Callable[..., Tensor], op_type: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = op_type.lower()
    function.__doc__ = f"ONNX's {op_type}."
    return function


def _unary(op_type: str) -> Callable[[Tensor], Tensor]:
    return _named(lambda x: call(op_type, x), op_type)


def _fractional(op_type: str) -> Callable[[Tensor], Tensor]:
    return _named(lambda x: call(op_type, *alike(x, fractional=True)), op_type)


def _binary(op_type: str) -> Callable[[Any, Any], Tensor]:
    return _named(lambda a, b: python_operator(op_type, a, b), op_type)


def _variadic(op_type: str, *, fractional: bool = False) -> Callable[..., Tensor]:
    return _named(lambda *xs: call(op_type, *alike(*xs, fractional=fractional)), op_type)


def _logical(op_type: str) -> Callable[..., Tensor]:
    return _named(lambda *xs: call(op_type, *map(truth, xs)).as_type(FLOAT32), op_type)


def truth(x: Any) -> Tensor:
    return as_tensor(x, np.dtype(bool))


identity, abs, sign, negative, relu = map(_unary, ("Identity", "Abs", "Sign", "Neg", "Relu"))
exp, log, sqrt, reciprocal, erf = map(_fractional, ("Exp", "Log", "Sqrt", "Reciprocal", "Erf"))
ceil, floor, rounde = map(_fractional, ("Ceil", "Floor", "Round"))
sigmoid, softplus, softsign = map(_fractional, ("Sigmoid", "Softplus", "Softsign"))
sin, sinh, asin, asinh = map(_fractional, ("Sin", "Sinh", "Asin", "Asinh"))
cos, cosh, acos, acosh = map(_fractional, ("Cos", "Cosh", "Acos", "Acosh"))
tan, tanh, atan, atanh = map(_fractional, ("Tan", "Tanh", "Atan", "Atanh"))
add, sub, mul, div, pow = map(_binary, ("Add", "Sub", "Mul", "Div", "Pow"))
less, greater, equal = map(_binary, ("Less", "Greater", "Equal"))
min, max = map(_variadic, ("Min", "Max"))
sum, mean = _variadic("Sum", fractional=True), _variadic("Mean", fractional=True)
_and, _or, _xor, _not = map(_logical, ("And", "Or", "Xor", "Not"))


def round(x: Tensor) -> Tensor:
    """Halves go away from zero. `rounde` sends them to the even neighbour, as ONNX does."""
    return where(x + 0.5 * sign(x), rounde(x), equal(abs(x - rounde(x)), 0.5))


def where(x: Any, y: Any, condition: Any) -> Tensor:
    return call("Where", truth(condition), *alike(x, y))


def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return call("Clip", *alike(x, min, max))


def cast(x: Tensor, to: Any) -> Tensor:
    return as_tensor(x).as_type(to)


def add_bias(x: Tensor, b: Tensor, axis: int = 0) -> Tensor:
    """Axis 0 adds `b` to each row of `x`, and axis 1 to each column."""
    if axis not in (0, 1):
        raise InputError(f"add_bias takes axis 0 or 1, not {axis}")
    return x + (b.reshape([-1, 1]) if axis else b if b.ndim() == 1 else b.reshape([-1]))


def prelu(x: Tensor, slope: Any) -> Tensor:
    return call("PRelu", *alike(x, slope))


def leakyrelu(x: Tensor, a: float = 0.01) -> Tensor:
    return call("LeakyRelu", x, alpha=float(a))


def elu(x: Tensor, alpha: float = 1) -> Tensor:
    return call("Elu", x, alpha=float(alpha))


def selu(x: Tensor, alpha: float = 1.67326, gamma: float = 1.0507) -> Tensor:
    return call("Selu", x, alpha=float(alpha), gamma=float(gamma))


def hardsigmoid(x: Tensor, alpha: float = 0.2, gamma: float = 0.5) -> Tensor:
    return call("HardSigmoid", x, alpha=float(alpha), beta=float(gamma))


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`approximate` is "none" or "tanh"."""
    return call("Gelu", x, approximate=approximate)


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)
