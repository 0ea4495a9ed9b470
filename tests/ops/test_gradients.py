"""Every gradient rule, against finite differences."""

import numpy as np
import pytest

from sonnx_q.ops.registry import OPERATORS, find
from tests.ops.cases import Case, check_gradient, floats, gradients_of, ints, normal, positive, table

X, OTHER, ROW, IMAGE = normal(2, 3, 4), normal(2, 3, 4, seed=1), normal(4), normal(2, 4, 5, 6)
LAST = IMAGE.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)  # as convolution leaves it in memory
ZEROS = floats(2, 0, 3, 4, 0, 0, 1, 2, 1, 2, 3, 4).reshape(3, 4)
LABELS, PICKS = ints(0, 2, 1, 1, 2, 2, 0, 1).reshape(2, 4), ints(0, 2, -1, 0, 1, 1, 2, 0).reshape(2, 2, 2)
BOXES = floats(0.3, 0.6, 4.2, 3.9, -1.2, 1.1, 7.3, 2.8, 2, 2, 2, 2).reshape(3, 4)
UNARY = """Abs Neg Exp Expm1 Erf Sin Cos Atan Sinh Cosh Tanh Asinh Sign Floor Ceil Round
    Relu Sigmoid Softplus Softsign Mish HardSwish Identity Gelu Selu"""
REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "SumSquare", "L1", "L2", "LogSum", "LogSumExp")
PLACINGS = (
    {},
    {"pads": (1, 0, 2, 1)},
    {"strides": (2, 3), "pads": (1, 1, 1, 1)},
    {"dilations": (2, 1), "strides": (1, 2)},
    {"auto_pad": "SAME_LOWER", "strides": (2, 1)},
)


def recurrent(op_type, gates, count=1, layout=0, **attributes):
    states = [
        normal(*(3, count) if layout else (count, 3), 2, seed=s) for s in range(1 + (op_type == "LSTM"))
    ]
    weights = normal(count, gates * 2, 5) / 2, normal(count, gates * 2, 2) / 2, normal(count, gates * 4) / 2
    peepholes = [normal(count, 6)] * (op_type == "LSTM")
    x, lengths = normal(3, 4, 5) if layout else normal(4, 3, 5), np.array([4, 2, 0], np.int32)
    return Case(
        op_type,
        x,
        *weights,
        lengths,
        *states,
        *peepholes,
        outputs=1 + len(states),
        layout=layout,
        **attributes,
    )


CASES = [
    *(Case(name, x) for name in UNARY.split() for x in (3 * X, normal())),
    *(Case(name, positive(2, 3)) for name in ("Reciprocal", "Sqrt", "Log", "Log1p")),
    *(Case(name, np.tanh(X) * 0.9) for name in ("Tan", "Asin", "Acos", "Atanh")),
    Case("Acosh", positive(3) + 1),
    *(
        Case(name, X, alpha=0.3)
        for name in ("LeakyRelu", "ThresholdedRelu", "Elu", "Celu", "HardSigmoid", "Swish")
    ),
    Case("Gelu", X, approximate="tanh"),
    Case("Shrink", X, bias=0.2),
    Case("PRelu", X, ROW),
    *(
        Case(name, X, axis=axis)
        for name in ("Softmax", "LogSoftmax", "Hardmax", "LogCumSumExp")
        for axis in (1, -1)
    ),
    *(
        Case(name, a, b)
        for name in ("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min")
        for a, b in ((normal(2, 1, 4), positive(3, 1)), (normal(), positive()))
    ),
    Case("Mod", 3 * X, ROW, fmod=1),
    Case("Pow", positive(2, 4), ROW),
    *(Case("Pow", X, np.int64(p)) for p in (0, 1, 2, 3, 4)),
    *(Case(name, X, ROW, OTHER) for name in ("Sum", "Mean", "Max")),
    Case("Clip", X, np.float32(-0.5), np.float32(0.7)),
    Case("Clip", X, None, np.float32(0.7)),
    Case("Where", OTHER > 0, X, ROW),
    Case("Cast", X, to=11),
    Case("CastLike", X, np.float64(1)),
    Case("Dropout", X, np.float32(0.25), True, seed=3),
    Case("Dropout", X),
    Case("Reshape", X, ints(0, -1)),
    Case("Flatten", X, axis=2),
    Case("Squeeze", normal(2, 1, 3), ints(1)),
    Case("Unsqueeze", X, ints(0, -1)),
    Case("Transpose", X, perm=(1, 2, 0)),
    Case("Transpose", X),
    Case("Expand", normal(3, 1), ints(2, 1, 4)),
    Case("Tile", X, ints(2, 1, 3)),
    *(Case("DepthToSpace", normal(1, 8, 2, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    *(Case("SpaceToDepth", normal(1, 2, 4, 6), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    Case("Concat", X, normal(2, 0, 4), normal(2, 1, 4), axis=-2),
    Case("Split", X, ints(1, 3), axis=2, outputs=2),
    Case("Split", X, axis=1, num_outputs=2, outputs=2),
    Case("Slice", X, ints(-1, 1), ints(-9, 3), ints(2, 1), ints(-2, 1)),
    *(
        Case("Pad", X, ints(0, 1, 5, 0, -1, 2), np.float32(2), mode=m)
        for m in ("constant", "reflect", "edge", "wrap")
    ),
    Case("Trilu", X, np.int64(1)),
    Case("Gather", X, PICKS, axis=1),
    Case("Gather", X, np.int64(-1), axis=-1),
    Case("GatherElements", X, PICKS, axis=1),
    Case("GatherND", X, PICKS, batch_dims=1),
    Case("ScatterElements", X, ints(2, 0).reshape(1, 1, 2), normal(1, 1, 2), axis=2),
    Case("ScatterND", X, ints(1, 2, 0, 0).reshape(2, 2), normal(2, 4)),
    *(
        Case("ScatterElements", X, PICKS, normal(2, 2, 2), axis=1, reduction=r)
        for r in ("add", "mul", "max", "min", "mean")
    ),
    Case("ScatterND", normal(2, 4), ints(1, 1, 1).reshape(3, 1), ZEROS, reduction="mul"),
    Case("ReverseSequence", X, ints(2, 3), batch_axis=0, time_axis=1),
    Case("TensorScatter", X, normal(2, 3, 2), ints(3, 1), axis=2, mode="circular"),
    Case("TopK", X, ints(2), axis=1),
    Case("Compress", X, [True, False, True], axis=1),
    Case("Compress", X, [True, False, True]),
    *(
        Case(f"Reduce{name}", positive(2, 3, 4) if name == "LogSum" else X, axes, keepdims=keep)
        for name in REDUCTIONS
        for axes, keep in ((ints(0, -1), 0), (ints(1), 1), (None, 0))
    ),
    Case("ReduceProd", ZEROS, ints(1)),
    *(
        Case(name, ZEROS, np.int64(1), exclusive=e, reverse=r)
        for name in ("CumSum", "CumProd")
        for e in (0, 1)
        for r in (0, 1)
    ),
    *(Case("MatMul", a, normal(*b)) for a in (X, ROW) for b in ((4,), (4, 5), (3, 1, 4, 2))),
    Case("MatMul", X, normal(5, 4).T),
    Case("Gemm", normal(4, 3), normal(5, 4), normal(5), alpha=0.5, beta=2.0, transA=1, transB=1),
    Case("Gemm", X, normal(4, 5)),
    Case("Gemm", ROW, normal(4, 5), normal()),
    Case("Einsum", X, normal(1, 4, 5), equation="...ij,...jk"),
    Case("Einsum", normal(3, 3, 2), ROW, normal(3), equation="iij,k,i->ki"),
    Case("Einsum", X, equation="ijk->"),
    Case("Einsum", normal(0, 3), normal(1, 3), equation="...i,...i"),
    *(
        Case("Conv", x, normal(m, 4 // group, 3, 2), normal(m), group=group, **placing)
        for placing in PLACINGS
        for x, m, group in ((IMAGE, 3, 1), (LAST, 6, 2), (IMAGE, 4, 4))
    ),
    Case("Conv", normal(2, 3, 7), normal(2, 3, 1), pads=(2, 1)),
    Case("Conv", normal(1, 2, 4, 3, 5), normal(2, 2, 2, 3, 2), strides=(1, 1, 2)),
    *(
        Case("ConvTranspose", IMAGE, normal(4, 3, 3, 2), normal(6), group=2, **placing)
        for placing in PLACINGS
    ),
    Case("ConvTranspose", IMAGE, normal(4, 1, 2, 2), group=4, strides=(3, 2), output_padding=(2, 1)),
    Case("ConvTranspose", X, normal(3, 2, 2), output_shape=(7,)),
    *(
        Case(name, LAST, kernel_shape=(3, 2), ceil_mode=1, **placing)
        for name in ("MaxPool", "AveragePool", "LpPool")
        for placing in PLACINGS
    ),
    Case("MaxPool", normal(2, 40, 30, 30), kernel_shape=(2, 2), strides=(2, 2)),
    Case("AveragePool", X, kernel_shape=(2,), strides=(2,), pads=(1, 0), ceil_mode=1, count_include_pad=1),
    Case("MaxUnpool", normal(1, 1, 2), ints(1, 2).reshape(1, 1, 2), kernel_shape=(2,), strides=(2,)),
    *(Case(name, LAST) for name in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")),
    Case("LayerNormalization", X, ROW, normal(4, seed=1)),
    Case("LayerNormalization", X, normal(3, 1), axis=1),
    Case("RMSNormalization", X, ROW),
    Case("GroupNormalization", LAST, ROW, positive(4), num_groups=2),
    Case("InstanceNormalization", IMAGE, ROW, positive(4)),
    *(Case("LpNormalization", X, axis=1, p=p) for p in (1, 2)),
    *(Case("LRN", IMAGE, size=size, alpha=0.5) for size in (2, 3)),
    *(
        Case(name, X, LABELS, positive(3), ignore_index=1, reduction=reduction, outputs=outputs)
        for name, outputs in (("NegativeLogLikelihoodLoss", 1), ("SoftmaxCrossEntropyLoss", 2))
        for reduction in ("none", "sum", "mean")
    ),
    Case("SoftmaxCrossEntropyLoss", normal(2, 3), ints(2, 0)),
    recurrent(
        "RNN",
        1,
        2,
        direction="bidirectional",
        activations=("Affine", "ScaledTanh"),
        activation_alpha=(0.5, 2.0),
        activation_beta=(0.1, 0.7),
    ),
    recurrent("GRU", 3, layout=1, clip=1.0),
    recurrent("GRU", 3, 2, direction="bidirectional", linear_before_reset=1),
    recurrent("LSTM", 4, 2, layout=1, direction="bidirectional"),
    recurrent(
        "LSTM",
        4,
        direction="reverse",
        input_forget=1,
        clip=1.0,
        activations=("HardSigmoid", "Elu", "Softsign"),
    ),
    *(
        Case("BatchNormalization", x, ROW, positive(4), normal(4, seed=1), positive(4), training_mode=mode)
        for x in (IMAGE, LAST, normal(5, 4))
        for mode in (0, 1)
    ),
    *(
        Case("GridSample", IMAGE, normal(2, 3, 4, 2), mode=mode, padding_mode=padding, align_corners=align)
        for mode in ("nearest", "linear", "cubic")
        for padding in ("zeros", "border", "reflection")
        for align in (0, 1)
    ),
    Case(
        "GridSample", normal(1, 2, 3, 1, 4), normal(1, 2, 2, 3, 3), padding_mode="reflection", align_corners=1
    ),
    *(
        Case(
            "RoiAlign",
            IMAGE,
            BOXES,
            ints(1, 0, 1),
            mode=mode,
            output_height=2,
            output_width=3,
            sampling_ratio=ratio,
        )
        for mode in ("avg", "max")
        for ratio in (0, 2)
    ),
    Case("Col2Im", normal(2, 12, 12), ints(5, 4), ints(3, 2), strides=(2, 1), pads=(1, 1, 1, 0)),
    Case(
        "DeformConv",
        IMAGE,
        normal(6, 2, 2, 3),
        normal(2, 24, 2, 4),
        normal(6),
        normal(2, 12, 2, 4),
        group=2,
        offset_group=2,
        strides=(2, 1),
    ),
    Case("DeformConv", IMAGE, normal(1, 4, 2, 2), normal(2, 8, 4, 5)),
    *(
        Case("DFT", normal(2, 5, 3, parts), length, np.int64(1), inverse=inverse, onesided=onesided)
        for parts, inverse, onesided in ((1, 0, 0), (2, 0, 0), (1, 0, 1), (1, 1, 0), (2, 1, 0), (2, 1, 1))
        for length in (None, np.int64(4), np.int64(11))
    ),
    Case("STFT", normal(2, 13), np.int64(3), normal(6)),
    Case("STFT", normal(2, 13, 2), np.int64(2), positive(5), onesided=0),
    Case("STFT", normal(2, 13, 1), np.int64(4), None, np.int64(5)),
]
CONSTANT = {"BatchNormalization": (3, 4), "Dropout": (1,), "RoiAlign": (1,)}


@table(*CASES)
def test_matches_finite_differences(case):
    check_gradient(case, CONSTANT.get(case.op_type, ()))


def test_the_table_has_every_rule_of_the_families_that_it_covers():
    families = {find(case.op_type).gradient_rule.__module__ for case in CASES}
    ruled = {
        op.name for op in OPERATORS.values() if op.gradient_rule and op.gradient_rule.__module__ in families
    }
    assert ruled == {case.op_type for case in CASES}


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case("MaxPool", np.ones((1, 1, 4), np.float32), kernel_shape=(2,)), [[[1, 1, 1, 0]]]),
        (Case("GlobalMaxPool", np.ones((1, 1, 3), np.float32)), [[[1, 0, 0]]]),
        (Case("ReduceMax", floats(2, 1, 2)), [0.5, 0, 0.5]),
        (Case("Max", floats(2, 1), floats(2, 3)), [0.5, 0]),
        (Case("Relu", floats(-1, 0, 1)), [0, 0, 1]),
        (Case("ReduceL2", floats(0, 0)), [0, 0]),
        (Case("Pow", floats(0, 2), floats(0, 2)), [0, 4]),
    ],
    ids=str,
)
def test_at_ties_and_corners_nothing_is_counted_twice_or_lost(case, expected):
    op = find(case.op_type)
    ys = op.compute(case.inputs, case.attributes)
    np.testing.assert_array_equal(
        gradients_of(op, case.inputs, case.attributes, ys, [np.ones_like(ys[0])])[0], expected
    )
