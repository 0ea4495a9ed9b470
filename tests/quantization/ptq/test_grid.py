import numpy as np
import pytest

from sonnx_q.formats.table import FORMATS
from sonnx_q.quantization.ptq.grid import Grid


@pytest.mark.parametrize("name", ["int8", "fp8", "int4", "nvfp4"])
def test_fast_rounding_is_the_cast_of_the_element_type(name):
    row = FORMATS[name]
    magnitudes = np.arange(0x7800, dtype=np.uint16).view(np.float16).astype(np.float32)  # every tie is here
    x = np.concatenate([magnitudes, np.nextafter(magnitudes, np.inf), -magnitudes])
    clipped = np.clip(x, -8 if name == "int4" else -row.top, row.top)
    expected = (np.rint(clipped) if "int" in name else clipped).astype(row.element).astype(np.float32)
    np.testing.assert_array_equal(Grid(row, row.block_size, x.dtype, True).round(x), expected)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_candidate_scales_are_stored_exactly_and_never_zero(name, dtype):
    block = np.random.default_rng(0).standard_normal((1, 16, 40)) * [0, *np.geomspace(1e-12, 1e3, 39)]
    grid = Grid(FORMATS[name], 16, np.dtype(dtype), True).fitted_to(block := block.astype(np.float32))
    scales = grid.scales(block)
    assert scales.all()
    np.testing.assert_array_equal(grid.stored(scales).astype(np.float32) * (grid.tensor_scale or 1), scales)
