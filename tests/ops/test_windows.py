"""Convolution and pooling."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sonnx_q.ops import correlation
from tests.ops.cases import (
    Case,
    check_against_onnxruntime,
    check_gradient,
    check_refused,
    codes,
    floats,
    ints,
    normal,
    table,
)

IMAGE = normal(2, 4, 5, 6)


@st.composite
def placings(draw):
    """Spatial sizes, and the attributes of windows that fit them."""
    rank = draw(st.integers(1, 3))
    kernel, strides, dilations, spare = (
        draw(st.tuples(*[st.integers(1, top)] * rank)) for top in (3, 3, 2, 5)
    )
    attributes = {"kernel_shape": kernel, "strides": strides}
    if (
        auto_pad := draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    ) == "NOTSET":
        attributes |= {"dilations": dilations, "pads": [draw(st.integers(0, k - 1)) for k in kernel * 2]}
    elif auto_pad != "VALID":  # with a stride beyond the kernel, ONNX Runtime crops where ONNX pads by 0
        attributes["strides"] = tuple(map(min, strides, kernel))
    return [2 * k + n for k, n in zip(kernel, spare, strict=True)], attributes | {"auto_pad": auto_pad}


GROUPS = st.sampled_from([(1, 3, 2), (2, 2, 3), (3, 1, 1), (2, 1, 2)])


@given(placings(), GROUPS)
def test_conv(placing, channels):
    (sizes, attributes), (group, c, m) = placing, channels
    w = normal(group * m, c, *attributes["kernel_shape"])
    check_against_onnxruntime(
        Case("Conv", normal(2, group * c, *sizes), w, normal(len(w)), group=group, **attributes)
    )


@given(placings(), GROUPS, st.booleans())
def test_conv_transpose(placing, channels, extra):
    (sizes, attributes), (group, c, m) = placing, channels
    if extra and attributes["auto_pad"] == "NOTSET":
        attributes["output_padding"] = [stride - 1 for stride in attributes["strides"]]
    x, w = normal(2, group * c, *sizes), normal(group * c, m, *attributes["kernel_shape"])
    check_against_onnxruntime(Case("ConvTranspose", x, w, normal(group * m), group=group, **attributes))


@pytest.mark.parametrize(
    ("op_type", "more"),
    [
        ("MaxPool", {"outputs": 2}),
        ("MaxPool", {"outputs": 2, "storage_order": 1}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 3}),
    ],
)
@given(placings(), st.integers(0, 1))
def test_pools(op_type, more, placing, ceil_mode):
    sizes, attributes = placing
    check_against_onnxruntime(Case(op_type, normal(2, 3, *sizes), ceil_mode=ceil_mode, **attributes, **more))


@table(
    Case("Conv", normal(0, 4, 5, 6), normal(3, 4, 2, 2), opset=7),
    Case("Conv", IMAGE, normal(3, 4, 1, 1), strides=(3, 4), auto_pad="SAME_UPPER"),
    Case("Conv", IMAGE, normal(3, 4, 1, 2), pads=(3, 0, 2, 4)),
    Case("Conv", IMAGE.astype(np.float16), normal(3, 4, 2, 2, dtype=np.float16)),
    *(
        Case("ConvTranspose", IMAGE, normal(4, 2, 3, 3), strides=(2, 2), output_shape=s)
        for s in ((10, 10), (12, 14))
    ),
    Case("MaxPool", codes(np.int8, 1, 2, 5), kernel_shape=(2,), pads=(1, 1), outputs=2),
    Case("MaxPool", normal(0, 2, 5), kernel_shape=(2,), opset=7),
    Case("AveragePool", IMAGE, kernel_shape=(2, 3), pads=(1, 1, 0, 2), opset=7),
    Case("MaxUnpool", normal(1, 1, 2), ints(1, 2).reshape(1, 1, 2), kernel_shape=(2,), strides=(2,)),
    *(
        Case(name, x)
        for name in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
        for x in (IMAGE, normal(0, 2, 3))
    ),
)
def test_matches_onnxruntime(case):
    check_against_onnxruntime(case)


def test_the_overhang_of_ceil_mode_is_not_padding():
    case = Case(
        "AveragePool",
        [[floats(6, 6, 6, 6)]],
        kernel_shape=(3,),
        strides=(3,),
        pads=(1, 0),
        ceil_mode=1,
        count_include_pad=1,
    )
    np.testing.assert_array_equal(case.run()[0], [[[4, 6]]])


@pytest.mark.parametrize("elements", [40, 2000])
@pytest.mark.parametrize(("group", "stride"), [(1, 1), (2, 2), (4, 1)])
def test_patches_are_the_same_in_pieces(monkeypatch, elements, group, stride):
    monkeypatch.setattr(correlation, "_PATCH_ELEMENTS", elements)
    case = Case(
        "Conv",
        normal(5, 4, 7, 3),
        normal(4, 4 // group, 3, 3),
        normal(4),
        group=group,
        pads=(1,) * 4,
        strides=(stride,) * 2,
    )
    check_against_onnxruntime(case)
    check_gradient(case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("Conv", IMAGE, normal(3, 2, 1, 1)), "do not fit"),
        (Case("Conv", IMAGE, normal(3, 2, 1, 1), group=2), "do not fit"),
        (Case("Conv", IMAGE, normal(3, 4, 1, 1), normal(1)), "the bias has shape"),
        (Case("Conv", IMAGE, normal(3, 4, 1, 1), kernel_shape=(2, 2)), "kernel_shape"),
        (Case("Conv", IMAGE, normal(3, 4, 7, 1)), "does not fit"),
        (Case("Conv", IMAGE, normal(3, 4, 1, 1), strides=(0, 1)), "strides"),
        (Case("Conv", IMAGE, normal(3, 4, 1, 1), pads=(1, 1)), "pads"),
        (Case("Conv", IMAGE, normal(3, 4, 1, 1), auto_pad="SAME"), "auto_pad"),
        (Case("ConvTranspose", IMAGE, normal(4, 1, 1, 1), output_padding=(1, 1)), "output_padding"),
        (Case("MaxPool", IMAGE, kernel_shape=(2,)), "does not fit"),
        (Case("MaxUnpool", normal(1, 1, 2), ints(1, 9).reshape(1, 1, 2), kernel_shape=(2,)), "index 9"),
    ],
    ids=str,
)
def test_refuses(case, message):
    check_refused(case, message)
