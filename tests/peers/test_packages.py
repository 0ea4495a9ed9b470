"""Packages that are not edited give on sonnx_q what they give on ONNX Runtime."""

import numpy as np
import pytest

from benchmarks.packages import run


@pytest.mark.parametrize(
    ("name", "count", "known"),
    [("rapidocr", 2, "Objects"), ("magika", 40, "python")],
)
def test_a_package_gives_the_same_results(name, count, known):
    theirs, ours = (run(engine, name, count) for engine in ("onnxruntime", "sonnx_q"))
    assert known in str(theirs.exact)
    assert ours.exact == theirs.exact
    np.testing.assert_allclose(ours.numbers, theirs.numbers, atol=1e-4)
