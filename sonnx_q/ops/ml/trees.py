"""Tree ensembles. All rows walk down all trees together, one level at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.ml.scores import (
    DOMAIN,
    TRANSFORMS,
    classifier_types,
    labels_of,
    regressor_types,
    transformed,
)
from sonnx_q.ops.registry import check_attributes, operator

# In the order of TreeEnsemble's numbers for them.
_TESTS: dict[str, Callable[[Array, Array], Array]] = {
    "BRANCH_LEQ": np.less_equal,
    "BRANCH_LT": np.less,
    "BRANCH_GTE": np.greater_equal,
    "BRANCH_GT": np.greater,
    "BRANCH_EQ": np.equal,
    "BRANCH_NEQ": np.not_equal,
}
_MEMBER = len(_TESTS)
_AGGREGATES = {"AVERAGE": np.add, "SUM": np.add, "MIN": np.fmin, "MAX": np.fmax}


@dataclass(frozen=True)
class _Forest:
    """A position is a branch's index, or the bitwise complement of a leaf's."""

    roots: Array
    features: Array
    tests: Array
    splits: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    members: Sequence[Array] = ()

    def leaves(self, x: Array) -> Array:
        """The leaf that each row reaches in each tree."""
        positions = np.tile(self.roots, (len(x), 1))
        for _ in range(len(self.tests) + 1):
            rows, trees = np.nonzero(positions >= 0)
            if not len(rows):
                return ~positions
            at = positions[rows, trees]
            values, tests = x[rows, self.features[at]], self.tests[at]
            holds = np.isnan(values) & self.missing_is_true[at]
            for number, test in enumerate(_TESTS.values()):
                holds |= (tests == number) & test(values, self.splits[at])
            for branch, members in zip(np.flatnonzero(self.tests == _MEMBER), self.members, strict=True):
                holds[at == branch] |= np.isin(values[at == branch], members)
            positions[rows, trees] = np.where(holds, self.if_true[at], self.if_false[at])
        raise InvalidModelError("a tree has a cycle")


def _aggregated(votes: Array, reached: Array, how: str) -> Array:
    """`votes` is [leaves, targets], with NaN where a leaf says nothing about a target."""
    combine = choice("aggregate_function", how, _AGGREGATES)
    if combine is not np.add:
        return np.nan_to_num(combine.reduce(votes[reached], 1))
    return np.nansum(votes[reached], 1) / (reached.shape[1] if how == "AVERAGE" else 1)


@operator("TreeEnsemble", domain=DOMAIN)
def tree_ensemble(
    x: Array,
    *,
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    nodes_falseleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Sequence[int],
    nodes_truenodeids: Sequence[int],
    tree_roots: Sequence[int],
    aggregate_function: int = 1,
    membership_values: Array | None = None,
    n_targets: int = 1,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    post_transform: int = 0,
) -> Array:
    members = np.empty(0) if membership_values is None else membership_values
    forest = _Forest(
        np.array(tree_roots),
        np.array(nodes_featureids),
        nodes_modes,
        nodes_splits,
        np.where(nodes_trueleafs, np.invert(nodes_truenodeids), nodes_truenodeids),
        np.where(nodes_falseleafs, np.invert(nodes_falsenodeids), nodes_falsenodeids),
        np.array(nodes_missing_value_tracks_true or [0] * len(nodes_modes), bool),
        np.split(members, np.flatnonzero(np.isnan(members)))[:-1],
    )
    votes = np.full((len(leaf_weights), n_targets), np.nan)
    votes[np.arange(len(votes)), leaf_targetids] = leaf_weights
    how = choice("aggregate_function", aggregate_function, dict(enumerate(_AGGREGATES)))
    transform = choice("post_transform", post_transform, dict(enumerate(TRANSFORMS.values())))
    return transform(_aggregated(votes, forest.leaves(x), how)).astype(x.dtype)


def _floats(attributes: dict[str, Any], name: str) -> Array:
    return np.asarray(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), np.float64)


def _listed_scores(x: Array, attributes: dict[str, Any], prefix: str, targets: int, how: str) -> Array:
    """The two older operators list branches and leaves together, each under a tree's and a node's number."""
    trees, modes = attributes["nodes_treeids"], attributes["nodes_modes"]
    keys = list(zip(trees, attributes["nodes_nodeids"], strict=True))
    position = {
        key: ~i if mode == "LEAF" else i for i, (key, mode) in enumerate(zip(keys, modes, strict=True))
    }
    numbers = {name: number for number, name in enumerate(_TESTS)} | {"LEAF": 0}

    def children(name: str) -> Array:
        listed = zip(trees, attributes[name], modes, strict=True)
        return np.array([0 if mode == "LEAF" else position[tree, node] for tree, node, mode in listed])

    forest = _Forest(
        np.array(list({key[0]: position[key] for key in reversed(keys)}.values())),
        np.array(attributes["nodes_featureids"]),
        np.array([choice("nodes_modes", mode, numbers) for mode in modes]),
        _floats(attributes, "nodes_values"),
        children("nodes_truenodeids"),
        children("nodes_falsenodeids"),
        np.array(attributes.get("nodes_missing_value_tracks_true") or [0] * len(keys), bool),
    )
    voters = zip(attributes[f"{prefix}_treeids"], attributes[f"{prefix}_nodeids"], strict=True)
    cells = [~position[key] for key in voters], attributes[f"{prefix}_ids"]
    votes = np.full((len(keys), targets), np.nan)
    votes[cells] = 0
    np.add.at(votes, cells, _floats(attributes, f"{prefix}_weights"))
    return _aggregated(votes, forest.leaves(np.atleast_2d(x)), how)


def _check_listed(op_type: str, attributes: dict[str, Any]) -> None:
    check_attributes(attributes, onnx.defs.get_schema(op_type, DOMAIN).attributes.keys())


@operator("TreeEnsembleRegressor", domain=DOMAIN)
def tree_ensemble_regressor(
    x: Array,
    *,
    aggregate_function: str = "SUM",
    n_targets: int = 1,
    post_transform: str = "NONE",
    **listed: Any,
) -> Array:
    _check_listed("TreeEnsembleRegressor", listed)
    scores, base = (
        _listed_scores(x, listed, "target", n_targets, aggregate_function),
        _floats(listed, "base_values"),
    )
    return transformed(scores + base if base.size else scores, post_transform)


@operator("TreeEnsembleClassifier", domain=DOMAIN)
def tree_ensemble_classifier(
    x: Array,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **listed: Any,
) -> tuple[Array, Array]:
    _check_listed("TreeEnsembleClassifier", listed)
    labels, base = labels_of(classlabels_int64s, classlabels_strings), _floats(listed, "base_values")
    scores = _listed_scores(x, listed, "class", len(labels), "SUM")
    if len(labels) == 2 and len(set(listed["class_ids"])) == 1:
        # Converters score only the second class of two: by its probability, or else by a margin.
        second = scores.sum(1, keepdims=True) + (base[-1] if base.size else 0)
        is_probability = (
            post_transform in ("NONE", "PROBIT") and (_floats(listed, "class_weights") >= 0).all()
        )
        scores = np.hstack([is_probability - second, second])
    elif base.size:
        scores += base
    return labels[scores.argmax(1)], transformed(scores, post_transform)


tree_ensemble_regressor.types(regressor_types)
tree_ensemble_classifier.types(classifier_types)
