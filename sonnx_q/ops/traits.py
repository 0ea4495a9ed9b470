"""What an operator declares about itself, so that no pass keeps a list of operators."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple


class Moves(Enum):
    """How the result is made of the first input's elements, which stay as they are."""

    REARRANGES = auto()
    """Each appears once."""
    SELECTS = auto()
    """Some may be left out or repeated."""


class WeightAxes(NamedTuple):
    """The axes of a GEMM or convolution of an activation x and a weight w. K is summed over."""

    k_in_x: int
    k_in_w: int
    outputs_in_w: int


def matrix_axes(attributes: Mapping[str, Any]) -> WeightAxes:
    k_in_w, outputs_in_w = (-1, -2) if attributes.get("transB") else (-2, -1)
    return WeightAxes(-2 if attributes.get("transA") else -1, k_in_w, outputs_in_w)


def filter_axes(attributes: Mapping[str, Any]) -> WeightAxes:
    return WeightAxes(1, 1, 0)


def transposed_filter_axes(attributes: Mapping[str, Any]) -> WeightAxes:
    return WeightAxes(1, 0, 1)
