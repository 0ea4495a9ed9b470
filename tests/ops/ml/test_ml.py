import numpy as np
import pytest
from onnx import TensorProto, helper

import sonnx_q
from tests.ops.cases import Case, check_against_onnxruntime, floats, ints, normal, table
from tests.support import run_onnxruntime

X = normal(9, 3)
HOLES = np.where(normal(9, 3, seed=1) > 0.8, np.float32("nan"), X)
WORDS = np.array(["a", "c", "z"], object)
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
TREES = {
    "nodes_treeids": [0, 0, 0, 0, 0, 1, 1, 1, 2],
    "nodes_nodeids": [0, 1, 2, 3, 4, 0, 1, 2, 0],
    "nodes_modes": ["BRANCH_LEQ", "BRANCH_GT", "LEAF", "LEAF", "LEAF", "BRANCH_LT", "LEAF", "LEAF", "LEAF"],
    "nodes_featureids": [0, 1, 0, 0, 0, 2, 0, 0, 0],
    "nodes_values": [0.3, -0.2, 0.0, 0.0, 0.0, 0.1, 0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 3, 0, 0, 0, 1, 0, 0, 0],
    "nodes_falsenodeids": [2, 4, 0, 0, 0, 2, 0, 0, 0],
    "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 1, 0, 0, 0],
}


def ml(op_type, *inputs, **attributes):
    return Case(op_type, *inputs, domain="ai.onnx.ml", **attributes)


def numbers(count):
    return normal(count).tolist()


def leaves(prefix, ids, weights):
    listed = {"treeids": [0, 0, 0, 1, 1, 2], "nodeids": [2, 3, 4, 1, 2, 0], "ids": ids, "weights": weights}
    return TREES | {f"{prefix}_{name}": values for name, values in listed.items()}


def svm(classes, **attributes):
    pairs = classes * (classes - 1) // 2
    shared = {
        "classlabels_ints": list(range(5, 5 + classes)),
        "kernel_params": [0.5, 1.0, 2.0],
        "rho": numbers(pairs),
    }
    vectors = {"vectors_per_class": [2] * classes, "support_vectors": numbers(6 * classes)}
    return ml(
        "SVMClassifier",
        X,
        outputs=2,
        coefficients=numbers((classes - 1) * 2 * classes),
        **shared | vectors | attributes,
    )


@table(
    ml("ArrayFeatureExtractor", X, ints(2, 0)),
    ml("ArrayFeatureExtractor", WORDS, ints(2, 0)),
    ml("Binarizer", X, threshold=0.5),
    ml("Scaler", X, offset=numbers(3), scale=[1.0, 2.0, 3.0]),
    *(ml("Normalizer", X, norm=norm) for norm in ["MAX", "L1", "L2"]),
    ml("Imputer", HOLES, imputed_value_floats=numbers(3), replaced_value_float=float("nan")),
    ml("Imputer", ints([1, 0, 2]), imputed_value_int64s=[7]),
    ml("FeatureVectorizer", X, X, inputdimensions=[2, 4]),
    ml("OneHotEncoder", WORDS, cats_strings=["c", "a"]),
    ml("OneHotEncoder", floats(1, 3), cats_int64s=[3, 2, 1]),
    ml("CategoryMapper", WORDS, cats_strings=["c", "a"], cats_int64s=[4, 5]),
    ml("LabelEncoder", ints(1, 5), classes_strings=["c", "a"], default_string="none"),
    ml("LinearRegressor", X, coefficients=numbers(6), intercepts=numbers(2), targets=2),
    *(
        ml(
            "LinearClassifier",
            X,
            outputs=2,
            coefficients=numbers(9),
            intercepts=numbers(3),
            classlabels_strings=["a", "b", "c"],
            post_transform=t,
        )
        for t in TRANSFORMS
    ),
    ml(
        "LinearClassifier",
        X,
        outputs=2,
        coefficients=numbers(3),
        intercepts=[0.1],
        classlabels_ints=[4, 7],
        post_transform="LOGISTIC",
    ),
    *(
        ml(
            "SVMRegressor",
            X,
            coefficients=numbers(4),
            support_vectors=numbers(12),
            n_supports=4,
            rho=[0.2],
            kernel_type=k,
            kernel_params=[0.5, 1.0, 2.0],
        )
        for k in ["LINEAR", "POLY", "RBF", "SIGMOID"]
    ),
    svm(3, kernel_type="RBF"),
    svm(2, kernel_type="POLY"),
    *(
        ml(
            "TreeEnsembleRegressor",
            HOLES,
            n_targets=2,
            base_values=[1.0, 2.0],
            aggregate_function=how,
            **leaves("target", [0, 1, 0, 0, 0, 1], numbers(6)),
        )
        for how in ["SUM", "AVERAGE", "MIN", "MAX"]
    ),
    *(
        ml(
            "TreeEnsembleClassifier",
            HOLES,
            outputs=2,
            classlabels_strings=["a", "b", "c"],
            post_transform=t,
            **leaves("class", [0, 1, 2, 1, 0, 2], [0.5, 0.2, 0.9, 0.4, 0.3, 0.1]),
        )
        for t in TRANSFORMS
    ),
    ml(
        "TreeEnsembleClassifier",
        X,
        outputs=2,
        classlabels_int64s=[0, 1],
        **leaves("class", [0] * 6, [0.1, 0.3, 0.2, 0.3, 0.05, 0.02]),
    ),
    ml(
        "TreeEnsembleClassifier",
        X,
        outputs=2,
        classlabels_int64s=[0, 1],
        base_values=[0.1],
        post_transform="LOGISTIC",
        **leaves("class", [0] * 6, [1.0, -0.7, 0.2, -0.4, 0.5, 0.05]),
    ),
)
def test_matches_onnxruntime(case):
    check_against_onnxruntime(case)


@table(svm(3, prob_a=[-1.0, -2.0, -0.5], prob_b=numbers(3)), svm(2, prob_a=[-1.5], prob_b=[0.1]))
def test_svm_probabilities_are_those_that_libsvm_iterates_towards(case):
    (labels, scores), (expected_labels, expected) = case.run(), run_onnxruntime(*case.model())
    np.testing.assert_array_equal(labels, expected_labels)
    np.testing.assert_allclose(scores, expected, atol=0.005)  # where that iteration stops


def test_maps_go_in_and_come_out():
    by_name = helper.make_map_type_proto(
        TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    nodes = [
        helper.make_node("DictVectorizer", ["x"], ["v"], domain="ai.onnx.ml", string_vocabulary=["a", "b"]),
        helper.make_node("ZipMap", ["v"], ["y"], domain="ai.onnx.ml", classlabels_strings=["c", "d"]),
    ]
    ports = (
        [helper.make_value_info("x", by_name)],
        [helper.make_value_info("y", helper.make_sequence_type_proto(by_name))],
    )
    model = helper.make_model(
        helper.make_graph(nodes, "g", *ports), opset_imports=[helper.make_opsetid("ai.onnx.ml", 1)]
    )
    assert sonnx_q.run_model(model, [{"b": 2.5, "z": 1.0}])["y"] == [{"c": 0, "d": 2.5}]


def test_cast_map():
    node = helper.make_node("CastMap", ["x"], ["y"], domain="ai.onnx.ml", map_form="SPARSE", max_map=3)
    np.testing.assert_array_equal(
        sonnx_q.run_node(node, [{2: "1.5", 0: "4"}])[0], floats([4, 0, 1.5]), strict=True
    )


def test_a_tree_with_a_cycle_is_refused():
    looped = leaves("target", [0] * 6, numbers(6)) | {"nodes_truenodeids": [0] * 9}
    with pytest.raises(sonnx_q.InvalidModelError, match="cycle"):
        ml("TreeEnsembleRegressor", X, **looped).run()
