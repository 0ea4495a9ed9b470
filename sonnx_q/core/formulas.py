"""Elementwise NumPy formulas that large operands run as one native pass, by tracing the formula itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from sonnx_q._machine import Declined, try_step
from sonnx_q.core.borrowing import borrows
from sonnx_q.formats.dtypes import Array

_INSTRUCTIONS: dict[Any, str] = {
    np.negative: "neg",
    np.absolute: "abs",
    np.sqrt: "sqrt",
    np.exp: "exp",
    np.tanh: "tanh",
    np.add: "add",
    np.subtract: "sub",
    np.multiply: "mul",
    np.divide: "div",
    np.maximum: "max",
    np.minimum: "min",
    np.less: "less",
    np.less_equal: "less_equal",
    np.equal: "equal",
    np.clip: "clip",
    np.where: "select",
}
_MIRRORED = {np.greater: "less", np.greater_equal: "less_equal"}


class Term(NDArrayOperatorsMixin):
    """Stands for an array in a formula. What the step "map" cannot do with it is declined."""

    def __init__(self, instruction: str, *operands: Any) -> None:
        self.instruction, self.operands = instruction, operands

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> "Term":
        if method != "__call__" or options or not (function in _INSTRUCTIONS or function in _MIRRORED):
            raise Declined(f"no instruction for {function.__name__}")
        if function in _MIRRORED:
            return Term(_MIRRORED[function], *operands[::-1])
        return Term(_INSTRUCTIONS[function], *operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> "Term":
        return self.__array_ufunc__(function, "__call__", *operands, **options)


def _run_traced(formula: Callable[..., Any], *arguments: Any) -> Array:
    inputs: list[Array] = []
    terms: list[Term] = []
    places: dict[Any, tuple[list[Any], int]] = {}

    def key(x: Any) -> Any:
        return id(x) if isinstance(x, Term) else repr(float(x))

    def visit(x: Any) -> None:
        if key(x) in places:
            return
        if is_computed := isinstance(x, Term) and x.instruction:
            for operand in x.operands:
                visit(operand)
        held: list[Any] = terms if is_computed else inputs
        places[key(x)] = held, len(held)
        held.append(x if is_computed else x.operands[0] if isinstance(x, Term) else np.float32(x))

    def number(x: Any) -> str:
        held, index = places[key(x)]
        return str(index + len(inputs) * (held is terms))

    leaves = [Term("", x) if isinstance(x, np.ndarray) else x for x in arguments]
    for leaf in leaves:  # first, so that the result has the layout of the first and the shape of them all
        if isinstance(leaf, Term):
            visit(leaf)
    visit(formula(*leaves))
    program = "; ".join(" ".join([term.instruction, *map(number, term.operands)]) for term in terms)
    return try_step("map", *inputs, inputs=len(inputs), program=program)


def fused(formula: Callable[..., Any]) -> Callable[..., Array]:
    """`formula` computes floats from arrays and settings, given by position, and does nothing in place."""
    return borrows(partial(_run_traced, formula))(formula)


plus, times = fused(np.add), fused(np.multiply)
