import weakref

import numpy as np
import pytest
from onnx.helper import make_node

from sonnx_q import InputError
from sonnx_q.graph.source import Source
from sonnx_q.runtime.observe import Observer
from tests.support import model_of, run_onnxruntime

FEED = {"x": np.arange(6, dtype=np.float32).reshape(2, 3)}
CHAIN = [make_node("Softmax", [x], [y]) for x, y in ("xa", "ab", "bc", "cy")]


def observer():
    return Observer(Source(model_of(CHAIN, FEED)).model())


def test_every_value_is_seen_in_order():
    seen = dict(observer().values(FEED))
    assert list(seen) == list("xabcy")
    for name, expected in zip("abcy", run_onnxruntime(model_of(CHAIN, FEED, "abcy"), FEED), strict=True):
        np.testing.assert_allclose(seen[name], expected, rtol=1e-6)


def test_a_value_is_dropped_after_its_last_reader():
    held = {}
    for name, value in observer().values(FEED):
        held[name] = weakref.ref(value)
        if name == "y":
            assert [n for n in "abc" if held[n]() is not None] == ["c"]


def test_later_nodes_read_what_is_swapped_in():
    seen = dict(observer().values(FEED, lambda name, x: np.zeros_like(x) if name == "a" else x))
    assert seen["a"].all()
    np.testing.assert_allclose(seen["b"], 1 / 3)


def test_feeds_are_checked():
    with pytest.raises(InputError, match="no input 'z'"):
        next(observer().values({"z": FEED["x"]}))
