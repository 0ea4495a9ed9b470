from docs.list_operators import PAGE, page
from tests.support import needs_onnx_1_24


@needs_onnx_1_24
def test_the_page_is_current():
    assert PAGE.read_text() == page(), "run `python docs/list_operators.py`"


def test_no_standard_operator_is_missing():
    assert [line for line in page().splitlines() if "**missing**" in line] == []
