"""Linear models and support vector machines."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.ml.scores import DOMAIN, classifier_types, labels_of, logistic, regressor_types, transformed
from sonnx_q.ops.registry import operator


def _products(x: Array, vectors: Sequence[float]) -> Array:
    return np.atleast_2d(x) @ np.reshape(vectors, (-1, x.shape[-1])).T


@operator("LinearRegressor", domain=DOMAIN)
def linear_regressor(
    x: Array,
    *,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Array:
    scores = _products(x, coefficients) + np.array(intercepts or 0)
    return transformed(scores.reshape(len(scores), targets), post_transform)


@operator("LinearClassifier", domain=DOMAIN)
def linear_classifier(
    x: Array,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Array, Array]:
    scores = _products(x, coefficients) + np.array(intercepts or 0)
    if scores.shape[1] == 1:
        scores = np.hstack([-scores, scores])
    return labels_of(classlabels_ints, classlabels_strings)[scores.argmax(1)], transformed(
        scores, post_transform
    )


def _kernel(x: Array, vectors: Sequence[float], kind: str, parameters: Sequence[float]) -> Array:
    gamma, offset, degree = parameters or (0, 0, 0)
    products = _products(x, vectors)

    def squared_distances() -> Array:
        norms = np.square(np.reshape(vectors, (-1, x.shape[-1]))).sum(1)
        return np.square(np.atleast_2d(x), dtype=np.float64).sum(1, keepdims=True) - 2 * products + norms

    kernels: dict[str, Callable[[], Array]] = {
        "LINEAR": lambda: products,
        "POLY": lambda: (gamma * products + offset) ** degree,
        "RBF": lambda: np.exp(-gamma * squared_distances()),
        "SIGMOID": lambda: np.tanh(gamma * products + offset),
    }
    return choice("kernel_type", kind, kernels)()


@operator("SVMRegressor", domain=DOMAIN)
def svm_regressor(
    x: Array,
    *,
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Sequence[float] = (0.0,),
    support_vectors: Sequence[float] = (),
) -> Array:
    features = _kernel(x, support_vectors, kernel_type, kernel_params) if n_supports else x
    scores = _products(features, coefficients) + rho[0]
    return transformed(np.where(scores > 0, 1.0, -1.0) if one_class else scores, post_transform)


def _coupled(first_wins: Array, pairs: Array, classes: int) -> Array:
    """Class probabilities from pairwise ones, by the least squares that libsvm approximates."""
    wins = np.zeros((len(first_wins), classes, classes))
    wins[:, pairs[:, 0], pairs[:, 1]], wins[:, pairs[:, 1], pairs[:, 0]] = first_wins, 1 - first_wins
    system = np.ones((len(wins), classes + 1, classes + 1))
    system[:, :-1, :-1] = np.eye(classes) * np.square(wins).sum(1)[:, None] - wins * wins.mT
    system[:, -1, -1] = 0
    return np.linalg.solve(system, np.eye(classes + 1)[-1])[:, :-1]


@operator("SVMClassifier", domain=DOMAIN)
def svm_classifier(
    x: Array,
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    rho: Sequence[float] = (0.0,),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Array, Array]:
    labels = labels_of(classlabels_ints, classlabels_strings)
    if not support_vectors:
        scores = _products(x, coefficients) + rho[0]
        return labels[scores.argmax(1)], transformed(scores, post_transform)
    # One decision for each pair of classes, from the support vectors of those two.
    pairs = np.array(list(itertools.combinations(range(len(labels)), 2)))
    owner, duals = (
        np.repeat(np.arange(len(labels)), vectors_per_class),
        np.reshape(coefficients, (len(labels) - 1, -1)),
    )
    weights = np.array([(owner == i) * duals[j - 1] + (owner == j) * duals[i] for i, j in pairs])
    scores = _kernel(x, support_vectors, kernel_type, kernel_params) @ weights.T + rho
    winners = np.where(scores > 0, pairs[:, 0], pairs[:, 1])
    votes = (winners[..., None] == np.arange(len(labels))).sum(1)
    if prob_a:
        scores = _coupled(logistic(-(scores * prob_a + prob_b)).clip(1e-7, 1 - 1e-7), pairs, len(labels))
    elif len(labels) == 2:
        scores = np.hstack([-scores, scores])
    return labels[votes.argmax(1)], transformed(scores, post_transform)


linear_regressor.types(regressor_types)
svm_regressor.types(regressor_types)
linear_classifier.types(classifier_types)
svm_classifier.types(classifier_types)
