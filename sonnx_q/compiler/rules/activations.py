"""Activations, as single nodes and as exporters spell them out."""

import math
from collections import Counter
from typing import NamedTuple

import onnx_ir as ir

from sonnx_q.compiler.view import View
from sonnx_q.formats.dtypes import FLOAT32
from sonnx_q.graph.nodes import both_ways, dtype_of, operands
from sonnx_q.ops.registry import attributes


class Activation(NamedTuple):
    x: ir.Value
    name: str
    low: float = -math.inf
    high: float = math.inf


def activation_of(view: View, y: ir.Value) -> Activation | None:
    node = view.producer(y, "Relu", "Clip", "Gelu", "HardSwish", "Swish", "Mul")
    if node is None:
        return None
    (x, low, high), attrs = operands(node, 3), attributes(node)
    match node.op_type:
        case "Relu":
            return Activation(x, "clip", 0)
        case "Clip":
            least, most = view.scalar(low) if low else -math.inf, view.scalar(high) if high else math.inf
            return (
                None
                if least is None or most is None or not least <= most
                else Activation(x, "clip", least, most)
            )
        case "Gelu" if attrs["approximate"] in ("none", "tanh"):
            return Activation(x, "gelu" if attrs["approximate"] == "none" else "gelu_tanh")
        case "HardSwish":
            return Activation(x, "hard_swish")
        case "Swish" if attrs["alpha"] == 1:
            return Activation(x, "silu")
        case "Mul" if dtype_of(y) == FLOAT32:  # in half precision each node of a spelling rounds
            return _spelled_out(view, y)
    return None


def _near(value: float | None, wanted: float) -> bool:
    return value is not None and math.isclose(value, wanted, rel_tol=2e-7)


def _factors(view: View, value: ir.Value, depth: int = 3) -> tuple[float, Counter[ir.Value]]:
    """A product of a few nodes, as its constant and the power of each other factor."""
    node = view.producer(value, "Mul", "Div", "Pow", readers=None if depth == 3 else 1)
    if node is None or not depth:
        return 1, Counter([value])
    a, b = operands(node, 2)
    if node.op_type == "Mul" and view.scalar(a, b) is not None:
        a, b = b, a
    number = view.scalar(b, a)
    if node.op_type == "Pow":
        return 1, Counter({a: int(number)} if number in (2, 3) else [value])
    if node.op_type == "Div" and not number:
        return 1, Counter([value])
    constant, factors = _factors(view, a, depth - 1)
    if number is not None:
        return constant * (number if node.op_type == "Mul" else 1 / number), factors
    other, more = _factors(view, b, depth - 1)
    return constant * other, factors + more


def _times(view: View, value: ir.Value, factor: ir.Value, power: int = 1) -> float | None:
    """c, if `value` is c * factor ** power."""
    constant, factors = (1, Counter([value])) if value is factor else _factors(view, value)
    return constant if factors == {factor: power} else None


def _spelled_out(view: View, y: ir.Value) -> Activation | None:
    constant, factors = _factors(view, y)
    if list(factors.values()) != [1, 1]:
        return None
    for x, gate in (tuple(factors), tuple(factors)[::-1]):
        if constant == 1 and (sigmoid := view.producer(gate, "Sigmoid")) and sigmoid.inputs[0] is x:
            return Activation(x, "silu")
        for curve, one in both_ways(view.producer(gate, "Add")):
            node = view.producer(curve, "Erf", "Tanh")
            if node is None or constant != 0.5 or view.scalar(one, curve) != 1:
                continue
            inner = operands(node, 1)[0]
            if node.op_type == "Erf" and _near(_times(view, inner, x), math.sqrt(0.5)):
                return Activation(x, "gelu")
            if node.op_type == "Tanh" and _is_gelu_cubic(view, inner, x):
                return Activation(x, "gelu_tanh")
    return None


def _is_gelu_cubic(view: View, inner: ir.Value, x: ir.Value) -> bool:
    constant, factors = _factors(view, inner)
    if list(factors.values()) != [1] or not _near(constant, math.sqrt(2 / math.pi)):
        return False
    terms = both_ways(view.producer(next(iter(factors)), "Add"))
    return any(linear is x and _near(_times(view, cubic, x, 3), 0.044715) for linear, cubic in terms)
