"""Elementwise functions of one number."""

import numpy as np

from sonnx_q.ops.elementwise import unary
from sonnx_q.ops.erf import erf

unary("Abs", np.abs, lambda x, y: np.sign(x))
unary("Neg", np.negative, lambda x, y: -1)
unary("Reciprocal", np.reciprocal, lambda x, y: -y * y)
unary("Sqrt", np.sqrt, lambda x, y: 0.5 / y)
unary("Exp", np.exp, lambda x, y: y)
unary("Expm1", np.expm1, lambda x, y: np.exp(x))
unary("Log", np.log, lambda x, y: 1 / x)
unary("Log1p", np.log1p, lambda x, y: 1 / (1 + x))
unary("Erf", erf, lambda x, y: 2 / np.pi**0.5 * np.exp(-x * x))

unary("Sin", np.sin, lambda x, y: np.cos(x))
unary("Cos", np.cos, lambda x, y: -np.sin(x))
unary("Tan", np.tan, lambda x, y: 1 + y * y)
unary("Asin", np.arcsin, lambda x, y: 1 / np.sqrt(1 - x * x))
unary("Acos", np.arccos, lambda x, y: -1 / np.sqrt(1 - x * x))
unary("Atan", np.arctan, lambda x, y: 1 / (1 + x * x))

unary("Sinh", np.sinh, lambda x, y: np.cosh(x))
unary("Cosh", np.cosh, lambda x, y: np.sinh(x))
unary("Tanh", np.tanh, lambda x, y: 1 - y * y)
unary("Asinh", np.arcsinh, lambda x, y: 1 / np.hypot(x, 1))
unary("Acosh", np.arccosh, lambda x, y: 1 / np.sqrt(x * x - 1))
unary("Atanh", np.arctanh, lambda x, y: 1 / (1 - x * x))

unary("Sign", np.sign, None)
unary("Floor", np.floor, None)
unary("Ceil", np.ceil, None)
unary("Round", np.rint, None)
