"""Shapes, slices, gathers, scatters and selection."""

import numpy as np
import pytest

from sonnx_q.errors import InvalidModelError
from sonnx_q.ops.slicing import sum_by_index
from tests.ops.cases import Case, check_against_onnxruntime, check_refused, floats, ints, normal, table

X, EMPTY, WORDS = normal(2, 3, 4), normal(2, 0, 4), np.array([["b", ""], ["a", "b"], ["b", ""]], object)
TIES, PICKS = floats(1, 3, 3, 1, 2, 2, 2, 2).reshape(2, 4), ints(0, 2, -1, 0, 1, 1, 2, 0).reshape(2, 2, 2)


@table(
    *(
        Case(name, x)
        for name in ("Shape", "Size", "Transpose", "Squeeze", "Identity")
        for x in (X, EMPTY, normal())
    ),
    Case("Shape", X, start=-9, end=-1),
    Case("Reshape", normal(1), ints()),
    Case("Reshape", EMPTY, ints(0, 5), allowzero=1),
    Case("Reshape", X, ints(0, -1), opset=7),
    *(Case("Flatten", x, axis=axis) for x, axis in ((EMPTY, 2), (X, 3), (X, -3), (normal(), 0))),
    Case("Squeeze", normal(1, 3, 1), opset=11, axes=[-1]),
    Case("Squeeze", normal(1, 3, 1), opset=7),
    Case("Unsqueeze", X, opset=7, axes=[4, 0]),
    Case("Unsqueeze", normal(), ints(-1, 0)),
    Case("Expand", normal(3, 1), ints(0, 1, 2)),
    Case("Tile", X, ints(1, 0, 2)),
    Case("DepthToSpace", normal(1, 8, 2, 3), blocksize=2, opset=7),
    Case("Concat", EMPTY, X, axis=1),
    Case("Split", X, opset=7, outputs=2, axis=2, split=[1, 3]),
    Case("Split", X, opset=11, outputs=3, axis=-2),
    Case("Split", X, opset=13, outputs=2),
    Case("Split", X, ints(0, 2), opset=13, outputs=2),
    Case("Split", normal(7), outputs=3, num_outputs=3),
    Case("Slice", X, opset=7, starts=[1, -3], ends=[99, -1]),
    Case("Slice", X, opset=9, starts=[1], ends=[3], axes=[2]),
    *(
        Case("Slice", X, ints(start), ints(end), ints(-1), ints(step))
        for start, end, step in ((-9, -(2**63), -1), (9, -9, -3), (2, 1, 1), (0, 2**63 - 1, 2**63 - 1))
    ),
    Case("Slice", EMPTY, ints(-1), ints(-9), ints(1), ints(-1)),
    Case("Pad", X, opset=7, pads=[0, 1, 2, 0, -1, 0], value=1.5),
    *(
        Case("Pad", X, ints(1, -1, 2, 2), None, ints(1, -1), mode=mode)
        for mode in ("constant", "reflect", "edge", "wrap")
    ),
    Case("Pad", EMPTY, ints(0, 1, 0, 0, 1, 0), np.float32(3)),
    Case("Pad", X, ints(-5, 6), None, ints(2)),
    Case("Trilu", X, np.int64(-1), upper=0),
    *(
        Case("Gather", x, picks, axis=1)
        for x in (X, WORDS.T.copy())
        for picks in (PICKS, np.int32(-1), ints())
    ),
    Case("Gather", WORDS[:, 0], np.int64(1)),
    Case("GatherElements", X, PICKS, axis=1),
    Case("GatherElements", X, PICKS[:, :0], axis=1),
    Case("GatherND", X, PICKS, batch_dims=1),
    Case("GatherND", X, ints(1, -1, 2)),
    Case("GatherND", X, ints().reshape(0, 2)),
    Case("Scatter", X, ints(2, 0).reshape(1, 1, 2), normal(1, 1, 2), axis=2, opset=9),
    *(
        Case("ScatterElements", X, PICKS, normal(2, 2, 2), axis=1, reduction=r)
        for r in ("add", "mul", "max", "min")
    ),
    Case("ScatterND", X, ints(1, -1).reshape(2, 1), normal(2, 3, 4, seed=1), reduction="add"),
    Case("ScatterND", X, ints().reshape(0, 1), normal(0, 3, 4), opset=11),
    Case("ReverseSequence", X, ints(2, 1, 1)),
    *(
        Case(name, TIES, axis=-1, keepdims=0, select_last_index=last)
        for name in ("ArgMax", "ArgMin")
        for last in (0, 1)
    ),
    Case("ArgMax", normal(3), keepdims=0, opset=7),
    Case("TopK", TIES, opset=7, outputs=2, k=3),
    *(Case("TopK", TIES, ints(k), outputs=2, largest=largest) for k in (0, 3) for largest in (0, 1)),
    *(Case("NonZero", x) for x in (X > 0, EMPTY)),
    Case("Compress", WORDS, [True, False, True], axis=0),
    *(Case("Unique", x, outputs=4, sorted=order) for x in (TIES, WORDS) for order in (0, 1)),
    Case("Unique", WORDS, outputs=4, axis=0),
    Case("Unique", TIES, outputs=4, axis=-1, sorted=0),
)
def test_matches_onnxruntime(case):
    check_against_onnxruntime(case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("Reshape", X, ints(-2, 4)), "cannot become"),
        (Case("Reshape", X, ints(5, -1)), "cannot reshape"),
        (Case("Flatten", X, axis=4), "out of range"),
        (Case("Squeeze", X, ints(0)), "size not equal to one"),
        (Case("Transpose", X, perm=(0, 0, 1)), "not an order"),
        (Case("Tile", X, ints(2)), "one for each"),
        (Case("Split", X, ints(1, 2), outputs=2), "cannot be split"),
        (Case("Split", X, ints(1, 1, 2), axis=2, outputs=2), "3 parts for 2 outputs"),
        (Case("Split", normal(5), num_outputs=4, outputs=4), "cannot be split"),
        (Case("Slice", X, ints(0), ints(1), ints(0), ints(0)), "zero"),
        (Case("Slice", X, ints(0, 0), ints(1, 1), ints(2, -1)), "twice"),
        (Case("Pad", X, ints(1, 1)), "two for each"),
        (Case("Pad", X, ints(-2, -1), None, ints(0)), "remove more"),
        (Case("Pad", X, ints(1, 1), None, ints(0), mode="symmetric"), "mode is"),
        (Case("Gather", X, ints(2)), "index 2 is out of range"),
        (Case("Gather", X, ints(-3)), "index -3 is out of range"),
        (Case("GatherElements", X, PICKS + 1, axis=1), "index 3 is out of range"),
        (Case("GatherElements", normal(1, 3, 4), PICKS, axis=1), "do not fit"),
        (Case("GatherND", X, ints(0, 3)), "index 3 is out of range"),
        (Case("ScatterND", X, ints(0).reshape(1, 1), normal(4)), "updates has shape"),
        (Case("TensorScatter", X, normal(2, 2, 4), ints(0, 2), opset=24), "do not fit"),
        (Case("ReverseSequence", X, ints(3, 1, 1)), "length 3"),
        (Case("TopK", X, ints(5), outputs=2), "K is 5"),
        (Case("Compress", X, [True] * 3, axis=0), "does not fit"),
    ],
    ids=str,
)
def test_refuses(case, message):
    check_refused(case, message)


def test_an_uneven_split_needs_opset_18():
    with pytest.raises(InvalidModelError, match="2 equal parts"):
        Case("Split", normal(5), opset=13, outputs=2).run()


def test_sums_by_index_with_common_and_rare_indices():
    indices = np.random.default_rng(0).geometric(0.2, 300) - 3
    parts, expected = normal(300, 5, dtype=np.float64), np.zeros((60, 5))
    np.add.at(expected, indices, parts)
    np.testing.assert_allclose(sum_by_index(parts, indices, 60, 0), expected)
