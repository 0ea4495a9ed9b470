"""Arithmetic, logic and activations. Truth values are 0.0 and 1.0, as in SINGA."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sonnx_q.eager.tensor import Tensor, alike, as_tensor, call, python_operator
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32


def _named(
    function: Callable[..., Tensor], op_type: str, meaning: str, operands: str, result: str, name: str = ""
) -> Callable[..., Tensor]:
    """`meaning` becomes the docstring, with the `operands` and the `result` of an example."""
    function.__name__ = function.__qualname__ = name = name or op_type.lower()
    function.__doc__ = f"{meaning}\n\nExample:\n    >>> autograd.{name}({operands})\n    {result}"
    return function


def _unary(op_type: str, *doc: str) -> Callable[[Tensor], Tensor]:
    return _named(lambda x: call(op_type, x), op_type, *doc)


def _fractional(op_type: str, *doc: str) -> Callable[[Tensor], Tensor]:
    return _named(lambda x: call(op_type, *alike(x, fractional=True)), op_type, *doc)


def _binary(op_type: str, *doc: str) -> Callable[[Any, Any], Tensor]:
    return _named(lambda a, b: python_operator(op_type, a, b), op_type, *doc)


def _variadic(op_type: str, *doc: str, fractional: bool = False) -> Callable[..., Tensor]:
    return _named(lambda *xs: call(op_type, *alike(*xs, fractional=fractional)), op_type, *doc)


def _logical(op_type: str, *doc: str) -> Callable[..., Tensor]:
    return _named(lambda *xs: call(op_type, *map(truth, xs)).as_type(FLOAT32), op_type, *doc)


def truth(x: Any) -> Tensor:
    return as_tensor(x, np.dtype(bool))


identity = _unary("Identity", "`x`, as a new Tensor through which gradients flow.", "[1.5, 2]", "[1.5 2. ]")
abs = _unary("Abs", "The magnitude of `x`.", "[-2, 3]", "[2 3]")
sign = _unary("Sign", "-1, 0 or 1, as `x` is below, at or above 0.", "[-2, 0, 3]", "[-1  0  1]")
negative = _unary("Neg", "`-x`.", "[-2, 3]", "[ 2 -3]", "negative")
relu = _unary("Relu", "`max(x, 0)`.", "[-2.0, 3.0]", "[0. 3.]")

exp = _fractional("Exp", "e to the power of `x`.", "[0, 1]", "[1.    2.718]")
log = _fractional("Log", "The natural logarithm of `x`.", "[1, 2]", "[0.    0.693]")
sqrt = _fractional("Sqrt", "The square root of `x`.", "[4, 9]", "[2. 3.]")
reciprocal = _fractional("Reciprocal", "`1 / x`.", "[2, 4]", "[0.5  0.25]")
erf = _fractional("Erf", "The error function of `x`.", "[0, 1]", "[0.    0.843]")
ceil = _fractional("Ceil", "`x` rounded up.", "[-1.5, 1.5]", "[-1.  2.]")
floor = _fractional("Floor", "`x` rounded down.", "[-1.5, 1.5]", "[-2.  1.]")
rounde = _fractional("Round", "`x` rounded, with halves to even.", "[1.5, 2.5]", "[2. 2.]", "rounde")
sigmoid = _fractional("Sigmoid", "`1 / (1 + exp(-x))`.", "[0, 1]", "[0.5   0.731]")
softplus = _fractional("Softplus", "`log(1 + exp(x))`.", "[0]", "[0.693]")
softsign = _fractional("Softsign", "`x / (1 + |x|)`.", "[-1, 3]", "[-0.5   0.75]")

sin = _fractional("Sin", "The sine of `x`, an angle in radians.", "[np.pi / 6]", "[0.5]")
cos = _fractional("Cos", "The cosine of `x`, an angle in radians.", "[np.pi / 3]", "[0.5]")
tan = _fractional("Tan", "The tangent of `x`, an angle in radians.", "[np.pi / 4]", "[1.]")
asin = _fractional("Asin", "The angle from -π/2 to π/2 whose sine is `x`.", "[1]", "[1.571]")
acos = _fractional("Acos", "The angle from 0 to π whose cosine is `x`.", "[-1]", "[3.142]")
atan = _fractional("Atan", "The angle from -π/2 to π/2 whose tangent is `x`.", "[1]", "[0.785]")
sinh = _fractional("Sinh", "The hyperbolic sine of `x`.", "[np.log(2)]", "[0.75]")
cosh = _fractional("Cosh", "The hyperbolic cosine of `x`.", "[np.log(2)]", "[1.25]")
tanh = _fractional("Tanh", "The hyperbolic tangent of `x`.", "[np.log(2)]", "[0.6]")
asinh = _fractional("Asinh", "The inverse of `sinh` at `x`.", "[0.75]", "[0.693]")
acosh = _fractional("Acosh", "The inverse of `cosh` at `x`, from 1 up.", "[1.25]", "[0.693]")
atanh = _fractional("Atanh", "The inverse of `tanh` at `x`, between -1 and 1.", "[0.6]", "[0.693]")

add = _binary("Add", "`a + b`.", "[1, 2], 10", "[11 12]")
sub = _binary("Sub", "`a - b`.", "10, [1, 2]", "[9 8]")
mul = _binary("Mul", "`a * b`.", "[1, 2], [3, 4]", "[3 8]")
div = _binary("Div", "`a / b`. Integers give floats.", "[1, 3], 2", "[0.5 1.5]")
pow = _binary("Pow", "`a ** b`.", "[2, 3], 2", "[4 9]")
less = _binary("Less", "1.0 where `a < b`, else 0.0.", "[1, 2, 3], 2", "[1. 0. 0.]")
greater = _binary("Greater", "1.0 where `a > b`, else 0.0.", "[1, 2, 3], 2", "[0. 0. 1.]")
equal = _binary("Equal", "1.0 where `a == b`, else 0.0.", "[1, 2, 3], 2", "[0. 1. 0.]")

min = _variadic("Min", "The least of the Tensors `xs`, at each position.", "[1, 4], [3, 2]", "[1 2]")
max = _variadic("Max", "The greatest of the Tensors `xs`, at each position.", "[1, 4], [3, 2]", "[3 4]")
sum = _variadic("Sum", "The Tensors `xs`, added up.", "[1, 4], [3, 2]", "[4. 6.]", fractional=True)
mean = _variadic("Mean", "The mean of the Tensors `xs`.", "[1, 4], [3, 2]", "[2. 3.]", fractional=True)

_and = _logical("And", "1.0 where neither of two `xs` is 0.", "[0, 1, 1], [0, 0, 1]", "[0. 0. 1.]", "_and")
_or = _logical("Or", "1.0 unless both of two `xs` are 0.", "[0, 1, 1], [0, 0, 1]", "[0. 1. 1.]", "_or")
_xor = _logical("Xor", "1.0 where just one of two `xs` is 0.", "[0, 1, 1], [0, 0, 1]", "[0. 1. 0.]", "_xor")
_not = _logical("Not", "1.0 where the one Tensor in `xs` is 0.", "[0, 2]", "[1. 0.]", "_not")


def round(x: Tensor) -> Tensor:
    """`x` rounded, with halves away from zero. `rounde` sends them to the even neighbour, as ONNX does.

    Example:
        >>> autograd.round(Tensor(data=[-2.5, 0.4, 2.5]))
        [-3.  0.  3.]
    """
    return where(x + 0.5 * sign(x), rounde(x), equal(abs(x - rounde(x)), 0.5))


def where(x: Any, y: Any, condition: Any) -> Tensor:
    """`x` where `condition` is not 0, and `y` elsewhere. Unlike in NumPy, the condition comes last.

    Example:
        >>> autograd.where([1, 2], [10, 20], [True, False])
        [ 1 20]
    """
    return call("Where", truth(condition), *alike(x, y))


def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """`x` held between `min` and `max`. None sets no bound.

    Example:
        >>> autograd.clip([-1, 3, 9], 0, 6)
        [0 3 6]
    """
    return call("Clip", *alike(x, min, max))


def cast(x: Tensor, to: Any) -> Tensor:
    """`x` in the type `to`, such as `tensor.int32` or a NumPy dtype. Floats are cut towards 0.

    Example:
        >>> autograd.cast([-1.7, 1.7], tensor.int32)
        [-1  1]
    """
    return as_tensor(x).as_type(to)


def add_bias(x: Tensor, b: Tensor, axis: int = 0) -> Tensor:
    """The matrix `x` with `b` added to each row if `axis` is 0, and to each column if it is 1.

    Example:
        >>> autograd.add_bias(m, Tensor(data=[10.0, 20.0]), axis=1)
        [[11. 12. 13.]
         [24. 25. 26.]]
    """
    if axis not in (0, 1):
        raise InputError(f"add_bias takes axis 0 or 1, not {axis}")
    return x + (b.reshape([-1, 1]) if axis else b if b.ndim() == 1 else b.reshape([-1]))


def prelu(x: Tensor, slope: Any) -> Tensor:
    """`x`, or `slope * x` where it is negative. The slope is a Tensor, and so can be trained.

    Example:
        >>> autograd.prelu([-2.0, 3.0], Tensor(data=[0.25]))
        [-0.5  3. ]
    """
    return call("PRelu", *alike(x, slope))


def leakyrelu(x: Tensor, a: float = 0.01) -> Tensor:
    """`x`, or `a * x` where it is negative.

    Example:
        >>> autograd.leakyrelu([-2.0, 3.0], 0.1)
        [-0.2  3. ]
    """
    return call("LeakyRelu", x, alpha=float(a))


def elu(x: Tensor, alpha: float = 1) -> Tensor:
    """`x`, or `alpha * (exp(x) - 1)` where it is negative.

    Example:
        >>> autograd.elu([-1.0, 3.0])
        [-0.632  3.   ]
    """
    return call("Elu", x, alpha=float(alpha))


def selu(x: Tensor, alpha: float = 1.67326, gamma: float = 1.0507) -> Tensor:
    """`gamma * elu(x, alpha)`.

    Example:
        >>> autograd.selu([-100.0, 1.0])
        [-1.758  1.051]
    """
    return call("Selu", x, alpha=float(alpha), gamma=float(gamma))


def hardsigmoid(x: Tensor, alpha: float = 0.2, gamma: float = 0.5) -> Tensor:
    """`alpha * x + gamma`, held between 0 and 1.

    Example:
        >>> autograd.hardsigmoid([-5.0, 1.0, 5.0])
        [0.  0.7 1. ]
    """
    return call("HardSigmoid", x, alpha=float(alpha), beta=float(gamma))


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution's CDF at `x`. `approximate` is "none" or "tanh".

    Example:
        >>> autograd.gelu([-1.0, 1.0])
        [-0.159  0.841]
    """
    return call("Gelu", x, approximate=approximate)


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`.

    Example:
        >>> autograd.silu(Tensor(data=[0.0, 1.0]))
        [0.    0.731]
    """
    return x * sigmoid(x)
