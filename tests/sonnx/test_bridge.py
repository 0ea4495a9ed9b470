"""The bridge, on graphs that Apache SINGA recorded, and against the values that it computed."""

import sys

import numpy as np
import pytest
from onnx import helper

import sonnx_q
from sonnx_q import UnsupportedError, sonnx
from tests.sonnx import singa_recording
from tests.sonnx.singa_recording import TENSOR_MODULE as tensor
from tests.support import model_of, run_onnxruntime
from tests.training import exported, weights_of
from tests.training import fresh_mode as fresh_mode

GRAPHS = singa_recording.load()


@pytest.fixture(autouse=True)
def recorded_singa(monkeypatch):
    monkeypatch.setitem(sys.modules, "singa.tensor", tensor)


@pytest.mark.parametrize("name", GRAPHS["computed"])
def test_an_export_gives_what_singa_computed(name):
    [x], [y] = GRAPHS["computed"][name]
    [got] = run_onnxruntime(exported([x], [y]), {"input": tensor.to_numpy(x)})
    np.testing.assert_allclose(got.reshape(got.shape or 1), tensor.to_numpy(y), 1e-5, 1e-5, strict=True)


def test_weights_keep_the_names_of_their_states():
    assert weights_of(exported(*GRAPHS["computed"]["network"])).keys() == set(GRAPHS["states"])


def test_a_target_that_is_listed_is_an_input():
    file, zeros = exported(*GRAPHS["listed target"]), np.zeros((3, 4), np.float32)
    assert run_onnxruntime(file, {"input_0": zeros, "input_1": zeros + 3})[0].tolist() == [9]


@pytest.mark.parametrize(("name", "cause"), [("own operator", "operator Twice"), ("called twice", "twice")])
def test_a_graph_without_a_form_is_refused(name, cause):
    with pytest.raises(UnsupportedError, match=cause):
        sonnx.to_onnx(*GRAPHS[name])


def test_a_rep_gives_singa_tensors_on_the_device_of_its_input():
    [x], [y] = GRAPHS["computed"]["relu"]
    rep = sonnx_q.prepare(model_of([helper.make_node("Relu", ["x"], ["y"])], {"x": tensor.to_numpy(x)}))
    [got] = rep.run([x])
    assert got.device is x.device
    np.testing.assert_array_equal(tensor.to_numpy(got), tensor.to_numpy(y))
