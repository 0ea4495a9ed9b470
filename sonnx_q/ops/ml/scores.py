"""From a model's raw scores to its outputs."""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from sonnx_q.formats.dtypes import FLOAT32, Array, DType
from sonnx_q.ops.activations import logistic
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.softmax import softmax

DOMAIN = "ai.onnx.ml"


def _softmax_of_nonzero(scores: Array) -> Array:
    return np.nan_to_num(softmax(np.where(np.abs(scores) > 1e-7, scores, -np.inf)))


def _probit(p: float) -> float:
    return NormalDist().inv_cdf(p) if 0 < p < 1 else {0.0: -np.inf, 1.0: np.inf}.get(p, np.nan)


# In the order of TreeEnsemble's numbers for them.
TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": softmax,
    "LOGISTIC": logistic,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": np.vectorize(_probit, [np.float64]),
}


def transformed(scores: Array, post_transform: str) -> Array:
    return choice("post_transform", post_transform, TRANSFORMS)(scores).astype(FLOAT32)


def labels_of(numbers: Sequence[int], names: Sequence[str]) -> Array:
    return np.array(names, object) if names else np.array(numbers or (0, 1), np.int64)


def classifier_types(x: DType | None, *, classlabels_strings: Sequence[str], **_: Any) -> list[DType]:
    return [labels_of((), classlabels_strings).dtype, FLOAT32]


def regressor_types(x: DType | None, **_: Any) -> list[DType]:
    return [FLOAT32]
