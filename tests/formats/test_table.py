import numpy as np
import pytest

from sonnx_q import InputError
from sonnx_q.formats import linear
from sonnx_q.formats.dtypes import E2M1, E4M3, INT4, INT8, UINT8
from sonnx_q.formats.table import FORMATS, absmax_of, number_format
from sonnx_q.kernels.dispatch import dispatch_threshold
from tests.ops.cases import normal, positive

LARGE = normal(130, 256) * 50


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", [INT8, UINT8, INT4, E4M3, E2M1])
@pytest.mark.parametrize(
    ("axis", "block", "scales"),
    [(0, 0, ()), (0, 0, (130,)), (-1, 16, (130, 16)), (0, 32, (5, 256)), (0, 10, (13, 256))],
)
def test_kernels_quantize_as_numpy_does(dtype, axis, block, scales):
    zero = None if dtype in (E4M3, E2M1) else np.full(scales, 3).astype(dtype)
    arguments = (LARGE.round(), (positive(*scales) * 2).round(), zero, dtype)
    with dispatch_threshold(0):
        native = linear.quantize(*arguments, axis=axis, block_size=block)
    with dispatch_threshold(np.inf):
        assert native.tobytes() == linear.quantize(*arguments, axis=axis, block_size=block).tobytes()


@pytest.mark.usefixtures("isa")
@dispatch_threshold(0)
def test_peaks():
    np.testing.assert_array_equal(absmax_of(LARGE, 1, 16), np.abs(LARGE).reshape(130, 16, 16).max(2))
    np.testing.assert_array_equal(absmax_of(LARGE, 0, 10), np.abs(LARGE).reshape(13, 10, 256).max(1))
    np.testing.assert_array_equal(absmax_of(LARGE, 0, 128)[1], np.abs(LARGE[128:]).max(0))
    np.testing.assert_array_equal(absmax_of(LARGE, -1, 0), np.abs(LARGE).max(0))


def test_nvfp4_divides_by_the_scale_that_is_stored():
    blocks = LARGE.reshape(130, 16, 16)
    tensor_scale = np.abs(LARGE).max() / np.float32(2688)
    scales = np.clip(np.abs(blocks).max(2) / (6 * tensor_scale), 2**-9, 448).astype(E4M3)
    codes = np.clip(blocks / (scales.astype(np.float32) * tensor_scale)[..., None], -6, 6).astype(E2M1)
    encoded = number_format("nvfp4").encode(LARGE, -1)
    assert (encoded.tensor_scale, encoded.scale.tobytes()) == (tensor_scale, scales.tobytes())
    assert encoded.codes.tobytes() == codes.tobytes()


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_stay_zeros_and_nan_is_refused(name):
    assert not FORMATS[name].encode(np.zeros((2, 40)), 1).decode().any()
    with pytest.raises(InputError, match="NaN"):
        FORMATS[name].encode(np.where(LARGE > 150, np.nan, LARGE), 1)
