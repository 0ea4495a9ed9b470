import itertools

import numpy as np
import pytest
from onnx.helper import make_node

import sonnx_q
from sonnx_q.graph.source import Source
from sonnx_q.passes.normalize import normalize
from tests.ops.cases import (
    Case,
    check_against_onnxruntime,
    check_gradient,
    check_refused,
    floats,
    ints,
    normal,
    table,
)
from tests.support import model_of, run_onnxruntime

X = normal(1, 2, 5, 10)
TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
TARGETS = [(floats(1, 1, 1.5, 0.75),), (None, ints(1, 2, 8, 7))]


@table(
    *(
        Case("Resize", X, None, *target, mode=mode, coordinate_transformation_mode=transformation)
        for target, mode, transformation in itertools.product(
            TARGETS, ["nearest", "linear", "cubic"], TRANSFORMATIONS
        )
    ),
    *(
        Case("Resize", X, None, floats(1, 1, 2, 0.5), nearest_mode=m)
        for m in ["floor", "ceil", "round_prefer_ceil"]
    ),
    Case("Resize", X, None, None, ints(1, 2, 3, 4), mode="linear", antialias=1),
    Case("Resize", X, None, None, ints(4, 4), axes=[2, 3], keep_aspect_ratio_policy="not_smaller"),
    Case("Resize", X, floats(), floats(), ints(1, 2, 7, 3), opset=11, mode="cubic", exclude_outside=1),
    Case(
        "Resize",
        X,
        floats(),
        floats(1, 1, 2, 3),
        opset=11,
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    ),
    *(Case("Resize", X, floats(1, 1, 1.5, 0.75), opset=10, mode=mode) for mode in ["nearest", "linear"]),
    *(Case("Upsample", X, floats(1, 1, 1.5, 2), opset=9, mode=mode) for mode in ["nearest", "linear"]),
    Case("Upsample", X, opset=7, scales=[1.0, 1.0, 2.0, 3.0]),
)
def test_matches_onnxruntime(case):
    check_against_onnxruntime(case)


@table(
    Case("Resize", X, None, floats(1, 1, 2, 0.5)),
    Case("Resize", X, None, None, ints(1, 2, 3, 13), mode="cubic", antialias=1),
    Case(
        "Resize",
        X,
        floats(0.2, 1.3),
        None,
        ints(6),
        axes=[3],
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
    ),
)
def test_gradient(case):
    check_gradient(case, constant=(1, 2))


@pytest.mark.parametrize("scale", [0.1, 0.3, 0.7, 0.9, 1.3])
def test_the_inferred_size_is_the_computed_one(scale):

    model = model_of(
        [make_node("Resize", ["x", "", "s"], ["y"])], {"x": X}, weights={"s": floats(1, 1, 1, scale)}
    )
    [y], [expected] = sonnx_q.run_model(model, [X]), run_onnxruntime(model, {"x": X})
    assert normalize(Source(model).model()).outputs[0].shape == y.shape == expected.shape


def test_integers_are_rounded_and_saturate():
    [y] = Case("Resize", np.array([0, 0, 255, 255], np.uint8), None, floats(2), mode="cubic").run()
    assert y.tolist() == [0, 0, 0, 58, 197, 255, 255, 255]


def test_scales_and_sizes_exclude_each_other():
    check_refused(Case("Resize", X, None, floats(1, 1, 2, 2), ints(1, 2, 3, 4)), "either 4 scales or 4 sizes")
    check_refused(Case("Resize", X, None, floats(1, 1, 2, 2), mode="area"), "mode is 'area'")
