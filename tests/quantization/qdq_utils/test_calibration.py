import numpy as np
import pytest

from sonnx_q import InputError
from sonnx_q.quantization.qdq_utils import (
    read_calibration_cache,
    replace_scale_values,
    write_calibration_cache,
)
from tests.tools_support import normal, parsed, run_checked, weights

HEADER = "TRT-8501-EntropyCalibration2\n"
CLEAN = f"{HEADER}x: 3f800000\n(Unnamed Layer* 3) [Shuffle]: out: 3e000000\nmaß:0: 3c000000\n"
SCALES = {"x_scale": 1.0, "(Unnamed Layer* 3) [Shuffle]: out_scale": 0.125, "maß:0_scale": 2**-7}


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\n \n" + CLEAN.replace("\n", " \n\n")).encode(),
        CLEAN.rstrip().replace("3f8", "3F8").encode(),
        CLEAN.removeprefix(HEADER).encode(),
        (CLEAN + "x: 3f800000\n").encode(),
    ],
)
def test_a_cache_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "cache").write_bytes(data)
    assert read_calibration_cache(tmp_path / "cache") == SCALES


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"{}", "line 1: expected a header"),
        (CLEAN[:-4].encode(), "line 4: expected '<tensor>"),
        (f"{HEADER}x: 0.5\n".encode(), "line 2"),
        (f"{HEADER}x: 7fc00000\n".encode(), "NaN"),
        (f"{CLEAN}x: 40000000\n".encode(), "line 5: 'x' has another scale"),
        (CLEAN.encode("latin-1"), "not UTF-8"),
    ],
)
def test_a_damaged_cache_is_refused(tmp_path, data, message):
    (tmp_path / "cache").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_calibration_cache(tmp_path / "cache")


def test_a_cache_is_written_whole_or_not_at_all(tmp_path):
    write_calibration_cache(tmp_path / "cache", SCALES)
    for scales in ({"x": 1.0}, {"a\nb_scale": 1.0}, {"x_scale": float("nan")}, {"x_scale": 1e39}):
        with pytest.raises(InputError):
            write_calibration_cache(tmp_path / "cache", scales)
    assert (tmp_path / "cache").read_bytes() == CLEAN.encode()


def quantized(kind="float", dtype=np.float32):
    text = f"""g ({kind}[3] x, bool c) => ({kind}[3] y) {{
        q = QuantizeLinear(x, x_scale, z) a = DequantizeLinear(q, x_scale, z)
        wq = QuantizeLinear(w, w_scale, z) b = DequantizeLinear(wq, w_scale, z)
        y = If(c) <else_branch = e () => ({kind}[3] n) {{ n = Neg(b) }},
            then_branch = t () => ({kind}[3] d) <{kind} a_scale>
                {{ r = QuantizeLinear(a, a_scale, z) d = DequantizeLinear(r, a_scale, z) }}> }}"""
    one = np.array(1, dtype)
    return parsed(text, x_scale=one, a_scale=one, w_scale=one, w=normal(3, dtype=dtype), z=np.int8(0))


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_scales_are_replaced_in_their_own_type(kind, dtype):
    model = quantized(kind, dtype)
    assert replace_scale_values(model.graph, {"x_scale": 0.25, "a_scale": 0.125, "unused_scale": 0}) is None
    np.testing.assert_array_equal(run_checked(model, x=[0.3, -1.7, 99], c=True)[0], [0.25, -1.75, 15.875])
    assert weights(model)["w_scale"] == 1


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"a_scale": 2}, "no 'x_scale', the scale of activation 'x'"),
        ({"x_scale": 2, "a_scale": 0}, "positive"),
    ],
)
def test_scales_are_replaced_all_or_none(scales, message):
    model = quantized()
    with pytest.raises(InputError, match=message):
        replace_scale_values(model.graph, scales)
    assert model == quantized()
