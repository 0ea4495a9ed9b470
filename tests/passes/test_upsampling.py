import numpy as np
import pytest

from tests.ops.cases import ints, normal
from tests.runtime.plans import check, kernels_of

HEAD = """
    big = Resize <mode = "{mode}"> (a, "", {growth})
    x = Concat <axis = 1> ({parts})
    z = Conv (x, w, bias)
    y = Relu (z)
"""


def run(text, channels, **options):
    feed = {"a": normal(2, 32, 3, 4), "b": normal(2, 5, 6, 12), "c": normal(2, 3, 6, 12)}
    weights = {"w": normal(7, channels, 1, 1), "bias": normal(7)}
    weights |= {"scales": np.float32([1, 1, 2, 3]), "sizes": ints(2, 32, 6, 12)}
    kinds = [kernel.split()[0] for kernel in kernels_of(check(text, feed, weights, **options), feed)]
    return "convolution" in kinds[: kinds.index("resize")]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("growth", ["scales", '"", sizes'])
@pytest.mark.parametrize(("parts", "channels"), [("big", 32), ("b, big", 37), ("c, big, b", 40)])
def test_a_pointwise_convolution_goes_before_upsampling(mode, growth, parts, channels):
    assert run(HEAD.format(mode=mode, growth=growth, parts=parts), channels)


def test_what_must_stay_in_order():
    text = HEAD.format(mode="linear", growth="scales", parts="b, big")
    assert not run(text, 37, outputs=("y", "big"))
    assert not run(text.replace("Conv", "Conv <strides = [2, 2]>"), 37)
    assert not run(text.replace("Conv", "Conv <pads = [1, 0, 0, 0]>"), 37)
