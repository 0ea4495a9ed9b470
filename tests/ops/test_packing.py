import numpy as np
import pytest
from onnx import defs
from onnx.reference import ReferenceEvaluator

from tests.ops.cases import Case, check_refused, codes
from tests.support import HAS_OPSET_29

if not HAS_OPSET_29:
    pytest.skip("needs the schemas and the reference of onnx 1.24", allow_module_level=True)

# The rows of the table in the operator's documentation: name, elements and bytes.
FORMATS = [
    (cells[1].strip(), int(cells[3]), int(cells[4]))
    for cells in (line.split("|") for line in defs.get_schema("DequantizePacked").doc.splitlines())
    if len(cells) > 4 and "gguf:" in cells[1]
]


def check_against_reference(case):
    model, feed = case.model()
    with np.errstate(all="ignore"):
        [expected] = ReferenceEvaluator(model).run(None, feed)
    [actual] = case.run()
    np.testing.assert_array_equal(actual, expected, strict=True)
    return actual


@pytest.mark.parametrize(
    "layout", [{"bits": 1}, {"bits": 5}, {"bits": 8}, {"radix": 3, "group_size": 39}], ids=str
)
@pytest.mark.parametrize("word", [2, 12])
@pytest.mark.parametrize("shape", [(41, 2), (0, 2), (3, 0)])
def test_pack_matches_the_reference_and_unpack_undoes_it(layout, word, shape):
    x = (codes(np.uint16, *shape) % layout.get("radix", 2 ** layout.get("bits", 0))).astype(np.uint8)
    packed = check_against_reference(Case("Pack", x, opset=29, axis=0, output_type=word, **layout))
    [y] = Case("Unpack", packed, np.int64(len(x)), opset=29, axis=0, **layout).run()
    np.testing.assert_array_equal(y, x, strict=True)


@pytest.mark.parametrize(("name", "elements", "size"), FORMATS)
def test_gguf_blocks_match_the_reference(name, elements, size):
    check_against_reference(
        Case("DequantizePacked", codes(np.uint8, 6 * size), opset=29, format=name, shape=[3, 2 * elements])
    )


def test_sizes_and_codes_that_do_not_fit_are_refused():
    octets = np.array([1, 9, 2], np.uint8)
    check_refused(Case("Pack", octets, opset=29, bits=3), "code 9 is too large")
    check_refused(Case("Unpack", octets, np.int64(9), opset=29, bits=3), "do not hold exactly 9 codes")
    check_refused(Case("DequantizePacked", octets, opset=29, format="gguf:q4_0", shape=[32]), "3 bytes")
