"""Pickles and checkpoints hold made-up names, which differ between releases and between loadings."""

import pickle
import warnings

import numpy as np
import pytest

from sonnx_q import sonnx
from sonnx_q.layer import checkpoint
from tests.finetune.fused_models import CASES, STORED, tensors, train
from tests.networks import distance
from tests.training import fresh_mode as fresh_mode


def result(net, feed):
    net.eval()
    return net(*tensors(feed))[0].data


def loaded(name, path):
    build, change = CASES[name]
    net = change(sonnx.SONNXModel(build()[0]))
    with warnings.catch_warnings(action="error"):
        net.load_states(path)
    return net


@pytest.mark.parametrize("name", CASES)
def test_what_the_first_release_stored_gives_its_results(name, tmp_path):
    (model, feed), expected = CASES[name][0](), checkpoint.read(STORED / f"{name}.zip")[1]["expected"].data
    assert distance([result(sonnx.SONNXModel(model), feed)], [expected]) > 0.1
    unpickled = pickle.loads((STORED / f"{name}.pickle").read_bytes())
    from_checkpoint = loaded(name, STORED / f"{name}.zip")
    unpickled.save_states(tmp_path / "again.zip")
    for net in unpickled, from_checkpoint, loaded(name, tmp_path / "again.zip"):
        assert distance([result(net, feed)], [expected]) < 1e-5
    trained_on = [result(train(net, feed), feed) for net in (unpickled, from_checkpoint)]
    np.testing.assert_array_equal(*trained_on)
    assert distance(trained_on[:1], [expected]) > 0.01


@pytest.mark.parametrize("name", CASES)
def test_states_and_pickles_pass_between_two_loadings(name):
    build, change = CASES[name]
    model, feed = build()
    net, other = train(change(sonnx.SONNXModel(model)), feed), change(sonnx.SONNXModel(model))
    other.set_states(net.get_states())
    for copy in other, pickle.loads(pickle.dumps(net)):
        np.testing.assert_array_equal(result(copy, feed), result(net, feed))


def test_a_pickled_quantizer_of_the_first_release_has_todays_row_of_the_format_table():
    net = pickle.loads((STORED / "encoder.pickle").read_bytes())
    assert {x.row.lowest_opset for x in net.sg_ir._imported.quantizers.values()} == {13}
