"""Elementwise NumPy formulas that large operands run as one native pass, by tracing the formula itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from sonnx_q.kernels.dispatch import Result, dispatches_to
from sonnx_q.kernels.elementwise import Instruction, chain
from sonnx_q.kernels.machine import Unsupported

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


def _run_traced(formula: Callable[..., Any], *arguments: Any) -> Any:
    given = [Term("", x) if isinstance(x, np.ndarray) else x for x in arguments]
    traced = formula(*given)
    *others, last = traced if isinstance(traced, tuple) else (traced,)
    # The arrays come first, so that the result has the layout of the first and the shape of them all.
    parts = {id(x): x for x in given if isinstance(x, Term)}
    for result in (*others, last):
        _after_their_operands(result, parts)
    computed = [x for x in parts.values() if isinstance(x, Term) and x.instruction]
    leaves = [x for x in parts.values() if not (isinstance(x, Term) and x.instruction)]
    numbers = {id(x): number for number, x in enumerate(leaves + computed)}
    program = [Instruction(x.instruction, tuple(numbers[id(y)] for y in x.operands)) for x in computed]
    inputs = [x.operands[0] if isinstance(x, Term) else np.float32(x) for x in leaves]
    kernel = chain(len(inputs), program, also=[numbers[id(x)] for x in others])
    y, *earlier = kernel.many(1 + len(others), *inputs)
    return (*earlier, y) if isinstance(traced, tuple) else y


def fused(formula: Callable[..., Result]) -> Callable[..., Result]:
    """`formula` computes floats from arrays and settings, given by position, and does nothing in place.

    It may return a tuple, whose last item no other is computed from.
    """
    return dispatches_to(partial(_run_traced, formula))(formula)


exp = fused(np.exp)
# NumPy makes one pass for these too, so only the threads gain, and there is no time to trace them.
plus, minus, times = (
    dispatches_to(chain(2, [Instruction(_INSTRUCTIONS[f], (0, 1))]), 2)(f)
    for f in (np.add, np.subtract, np.multiply)
)
