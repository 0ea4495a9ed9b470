"""Einsum."""

import string
from collections.abc import Sequence
from functools import partial

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.arguments import check_one_type
from sonnx_q.ops.elementwise import unbroadcast
from sonnx_q.ops.registry import Gradients, operator


def spelled_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The operands' terms and the result's, with a letter for each axis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        raise InputError(f"{equation!r} has {len(terms)} terms for {len(ranks)} operands")
    hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    if not arrow:
        result = "..." + "".join(
            sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        )
    terms = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, hidden, strict=True)]
    return terms, result.replace("...", spare)


def _contract(terms: list[str], result: str, operands: tuple[Array, ...]) -> Array:
    return np.asarray(np.einsum(f"{','.join(terms)}->{result}", *operands, optimize=len(operands) > 1))


@operator("Einsum", widen=True)
def einsum(*operands: Array, equation: str) -> Array:
    check_one_type(*operands)
    terms, result = spelled_out(equation, [x.ndim for x in operands])
    return _contract(terms, result, operands).astype(operands[0].dtype, copy=False)


@einsum.gradient
def _(dy: Array, y: Array, *operands: Array, equation: str) -> Gradients:
    terms, result = spelled_out(equation, [x.ndim for x in operands])

    def of_operand(index: int) -> Array:
        own, others = "".join(dict.fromkeys(terms[index])), [result, *terms[:index], *terms[index + 1 :]]
        shared = "".join(letter for letter in own if letter in "".join(others))
        part = _contract(others, shared, (dy, *operands[:index], *operands[index + 1 :]))
        part = np.expand_dims(part, [axis for axis, letter in enumerate(own) if letter not in shared])
        dx = np.zeros(operands[index].shape, dy.dtype)
        diagonal = np.einsum(f"{terms[index]}->{own}", dx) if own else dx  # a view
        diagonal[...] = unbroadcast(
            part, tuple(1 if n == 1 else m for m, n in zip(part.shape, diagonal.shape, strict=True))
        )
        return dx

    return [partial(of_operand, index) for index in range(len(operands))]
