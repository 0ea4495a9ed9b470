import numpy as np

from tests.ops.cases import codes, floats, ints, normal, table
from tests.ops.contrib.oracle import check, check_error, errors, int32, ms

X, IDS = normal(2, 3, 4), ints([1, 2, 3, 1, 2, 4, 1, 2], [0, 0, 0, 3, 3, 4, 3, 3])


@table(
    ms("Trilu", X),
    ms("Trilu", X, np.int64(-1), upper=0),
    ms("Range", ints(2), ints(7)),
    ms("Range", np.float32(2), floats(-1), floats(-0.75)),
    ms("Pad", X, ints([0, 1, -1, 1, 0, 2]), floats(7)),
    ms("Pad", X, ints(0, 1, 2, 0, 0, 1), mode="reflect"),
    ms("GatherND", X, int32([[1, 2], [0, -1]])),
    ms("ExpandDims", X, int32(-2)),
    *(
        ms(
            "GridSample",
            X[None],
            normal(1, 3, 2, 2) / 2,
            mode=mode,
            padding_mode=padding,
            align_corners=corners,
        )
        for mode, padding, corners in [
            ("bilinear", "zeros", 0),
            ("nearest", "border", 1),
            ("bicubic", "reflection", 1),
        ]
    ),
    *(ms("NGramRepeatBlock", IDS, normal(2, 5), ngram_size=size) for size in (1, 2, 3, 8, 9)),
    ms("UnfoldTensor", X, size=3),
    ms("UnfoldTensor", codes(np.int32, 7, 2), size=2, dim=0, step=2),
    *(ms("DynamicTimeWarping", normal(*shape)) for shape in [(7, 19), (1, 9, 4), (1, 5), (5, 1)]),
    *(ms("DynamicTimeWarping", np.round(normal(6, 9, seed=seed))) for seed in range(3)),  # with ties
)
def test_matches_onnxruntime(case):
    check(case)


@errors(
    (ms("NGramRepeatBlock", IDS, normal(2, 4), ngram_size=3), "token 4 is out of range"),
    (ms("NGramRepeatBlock", IDS, normal(3, 5), ngram_size=3), "expected a row each"),
    (ms("UnfoldTensor", X, size=5), "do not fit an axis of 4"),
    (ms("DynamicTimeWarping", X), "expected one matrix"),
)
def test_bad_input(case, message):
    check_error(case, message)
