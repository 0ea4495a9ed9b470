import itertools

import numpy as np

from tests.ops.cases import (
    Case,
    check_against_onnxruntime,
    check_gradient,
    floats,
    ints,
    normal,
    positive,
    table,
)

X = normal(2, 4, 6, 7)
BOXES = floats([0.5, 1, 5, 4.5], [-2, -1, 3, 9], [2, 2, 2.2, 2.1])


@table(
    *(
        Case("GridSample", X, 2 * normal(2, 3, 5, 2), mode=mode, padding_mode=padding, align_corners=align)
        for mode, padding, align in itertools.product(
            ["linear", "nearest", "cubic"], ["zeros", "border", "reflection"], [0, 1]
        )
    ),
    Case("GridSample", X, normal(2, 3, 5, 2), opset=16, mode="bicubic"),
    Case("GridSample", normal(1, 2, 3, 4, 5), normal(1, 2, 3, 2, 3)),
    Case("RoiAlign", X, BOXES, ints(1, 0, 1), output_height=2, output_width=3),
    Case("RoiAlign", X, BOXES, ints(1, 0, 1), opset=10, output_height=2, sampling_ratio=2, spatial_scale=0.5),
    Case("MaxRoiPool", X, np.hstack([floats([1], [0], [1]), BOXES]), pooled_shape=[2, 3], spatial_scale=0.9),
    *(
        Case(
            "NonMaxSuppression",
            positive(2, 30, 4),
            normal(2, 3, 30),
            ints(9),
            floats(0.2),
            floats(0),
            center_point_box=c,
        )
        for c in (0, 1)
    ),
    Case(
        "Col2Im",
        normal(2, 12, 15),
        ints(5, 7),
        ints(2, 3),
        strides=[2, 1],
        pads=[1, 0, 0, 2],
        dilations=[1, 2],
    ),
    Case(
        "DeformConv",
        X,
        normal(6, 2, 2, 3),
        normal(2, 24, 3, 7),
        normal(6),
        positive(2, 12, 3, 7),
        opset=22,
        group=2,
        offset_group=2,
        strides=[2, 1],
        pads=[0, 1, 0, 1],
    ),
    Case("Det", normal(2, 3, 3)),
)
def test_matches_onnxruntime(case):
    check_against_onnxruntime(case)


@table(Case("Det", normal(2, 3, 3)), Case("Det", floats([1, 2], [2, 4])))
def test_gradient(case):
    check_gradient(case)


def test_an_image_that_cannot_be_decoded_is_empty():
    assert Case("ImageDecoder", np.frombuffer(b"not an image", np.uint8)).run()[0].size == 0
