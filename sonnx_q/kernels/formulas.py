"""Elementwise NumPy formulas that large operands run as one native pass, by tracing the formula itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from sonnx_q.kernels.dispatch import dispatches_to
from sonnx_q.kernels.elementwise import Instruction, chain
from sonnx_q.kernels.machine import Array, Unsupported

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
    """Stands for an array in a formula. What the step "map" cannot do with it is `Unsupported`."""

    def __init__(self, instruction: str, *operands: Any) -> None:
        self.instruction, self.operands = instruction, operands

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> "Term":
        if method != "__call__" or options or not (function in _INSTRUCTIONS or function in _MIRRORED):
            raise Unsupported(f"no instruction for {function.__name__}")
        if function in _MIRRORED:
            return Term(_MIRRORED[function], *operands[::-1])
        return Term(_INSTRUCTIONS[function], *operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> "Term":
        return self.__array_ufunc__(function, "__call__", *operands, **options)


def _after_their_operands(term: Any, found: dict[int, Any]) -> dict[int, Any]:
    """Everything that a term is made of, and the term, by `id`."""
    if id(term) not in found:
        for operand in term.operands if isinstance(term, Term) and term.instruction else ():
            _after_their_operands(operand, found)
        found[id(term)] = term
    return found


def _run_traced(formula: Callable[..., Any], *arguments: Any) -> Array:
    given = [Term("", x) if isinstance(x, np.ndarray) else x for x in arguments]
    # The arrays come first, so that the result has the layout of the first and the shape of them all.
    parts = _after_their_operands(formula(*given), {id(x): x for x in given if isinstance(x, Term)}).values()
    computed = [x for x in parts if isinstance(x, Term) and x.instruction]
    leaves = [x for x in parts if not (isinstance(x, Term) and x.instruction)]
    numbers = {id(x): number for number, x in enumerate(leaves + computed)}
    program = [Instruction(x.instruction, tuple(numbers[id(y)] for y in x.operands)) for x in computed]
    inputs = [x.operands[0] if isinstance(x, Term) else np.float32(x) for x in leaves]
    return chain(len(inputs), program)(*inputs)


def fused(formula: Callable[..., Any]) -> Callable[..., Array]:
    """`formula` computes floats from arrays and settings, given by position, and does nothing in place."""
    return dispatches_to(partial(_run_traced, formula))(formula)


exp = fused(np.exp)
# NumPy makes one pass for these too, so only the threads gain.
plus, minus, times = (
    dispatches_to(partial(_run_traced, f), 8)(f) for f in (np.add, np.subtract, np.multiply)
)
