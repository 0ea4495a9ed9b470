"""GELU, SiLU and hard swish: x times a gate that is a function of x."""

import math
from collections import Counter

import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32
from sonnx_q.graph.nodes import both_ways, dtype_of, operands
from sonnx_q.ops.registry import attributes
from sonnx_q.passes.analysis import Analysis
from sonnx_q.passes.fuse.fusion import Fusion


def recognise(fusion: Fusion, node: ir.Node) -> ir.Value | None:
    analysis, y = fusion.analysis, node.outputs[0]
    if dtype_of(y) != FLOAT32:  # in half precision each node of a spelling rounds
        return None
    constant, factors = _factors(analysis, y)
    if list(factors.values()) != [1, 1]:
        return None
    a, b = factors
    for x, gate in (a, b), (b, a):
        sigmoid = analysis.producer(gate, "Sigmoid")
        if constant == 1 and sigmoid and sigmoid.inputs[0] is x:
            return fusion.node("Swish", x)
        if _is_hard_sigmoid(analysis, constant, gate, x):
            return fusion.node("HardSwish", x)
        if constant == 0.5 and (approximate := _gelu_gate(analysis, gate, x)):
            return fusion.node("Gelu", x, approximate=approximate)
    return None


def _is_hard_sigmoid(analysis: Analysis, constant: float, gate: ir.Value, x: ir.Value) -> bool:
    """Whether constant * gate is clip(x / 6 + 1 / 2, 0, 1), as one node or as clip(x + 3, 0, 6) / 6."""
    if node := analysis.producer(gate, "HardSigmoid"):
        slope, offset = attributes(node)["alpha"], attributes(node)["beta"]
        return node.inputs[0] is x and constant == 1 and _near(slope, 1 / 6) and offset == 0.5
    if not (clip := analysis.producer(gate, "Clip")) or not _near(constant, 1 / 6):
        return False
    shifted, low, high = operands(clip, 3)
    terms = both_ways(analysis.producer(shifted, "Add"))
    is_shifted = any(own is x and analysis.scalar(three, x) == 3 for own, three in terms)
    return is_shifted and (analysis.scalar(low), analysis.scalar(high)) == (0, 6)


def _gelu_gate(analysis: Analysis, gate: ir.Value, x: ir.Value) -> str | None:
    """Gelu's `approximate`, if the gate is 1 + erf(x / sqrt(2)), or 1 + tanh of the usual cubic."""
    for curve, one in both_ways(analysis.producer(gate, "Add")):
        node = analysis.producer(curve, "Erf", "Tanh")
        if node is None or analysis.scalar(one, curve) != 1:
            continue
        [inner] = operands(node, 1)
        if node.op_type == "Erf" and _near(_times(analysis, inner, x), math.sqrt(0.5)):
            return "none"
        if node.op_type == "Tanh" and _is_gelu_cubic(analysis, inner, x):
            return "tanh"
    return None


def _is_gelu_cubic(analysis: Analysis, inner: ir.Value, x: ir.Value) -> bool:
    constant, factors = _factors(analysis, inner)
    if list(factors.values()) != [1] or not _near(constant, math.sqrt(2 / math.pi)):
        return False
    terms = both_ways(analysis.producer(next(iter(factors)), "Add"))
    return any(linear is x and _near(_times(analysis, cubic, x, 3), 0.044715) for linear, cubic in terms)


def _near(value: float | None, wanted: float) -> bool:
    return value is not None and math.isclose(value, wanted, rel_tol=2e-7)


def _factors(analysis: Analysis, value: ir.Value, depth: int = 3) -> tuple[float, Counter[ir.Value]]:
    """A product of a few nodes, as its constant and the power of each other factor."""
    node = analysis.producer(value, "Mul", "Div", "Pow", readers=None if depth == 3 else 1)
    if node is None or not depth:
        return 1, Counter([value])
    a, b = operands(node, 2)
    if node.op_type == "Mul" and analysis.scalar(a, b) is not None:
        a, b = b, a
    number = analysis.scalar(b, a)
    if node.op_type == "Pow":
        return 1, Counter({a: int(number)} if number in (2, 3) else [value])
    if node.op_type == "Div" and not number:
        return 1, Counter([value])
    constant, factors = _factors(analysis, a, depth - 1)
    if number is not None:
        return constant * (number if node.op_type == "Mul" else 1 / number), factors
    other, more = _factors(analysis, b, depth - 1)
    return constant * other, factors + more


def _times(analysis: Analysis, value: ir.Value, factor: ir.Value, power: int = 1) -> float | None:
    """c, if `value` is c * factor ** power."""
    constant, factors = (1, Counter([value])) if value is factor else _factors(analysis, value)
    return constant if factors == {factor: power} else None
