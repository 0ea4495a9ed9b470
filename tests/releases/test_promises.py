"""Programs written against a release keep working, and what it stored opens. Each folder is one release."""

import inspect
import json
import lzma
import pickle
from pathlib import Path

import numpy as np
import pytest

import sonnx_q
from sonnx_q import sonnx
from sonnx_q.quantization import qdq_utils
from tests.networks import distance
from tests.releases import stored
from tests.training import fresh_mode as fresh_mode

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/surface.json.xz"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def surface_of(release):
    return json.loads(lzma.decompress((release / "surface.json.xz").read_bytes()))


def accepts(signature, old):
    new = stored.calls_of(signature)
    return (
        new["positional"][: len(old["positional"])] == old["positional"]
        and set(old["keyword"]) <= set(new["keyword"])
        and set(new["required"]) <= set(old["required"])
    )


def test_the_first_release_is_there():
    assert RELEASES[0].name == "1"


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        (lambda a, b=0, c=0, *, d=0: 0, True),
        (lambda a, c=0, b=0: 0, False),
        (lambda a, b: 0, False),
        (lambda a, /, b=0: 0, False),
        (lambda a, *, b=0: 0, False),
        (lambda a, b=0, *, c: 0, False),
    ],
)
def test_which_changes_break_a_call(new, verdict):
    assert accepts(inspect.signature(new), stored.calls_of(inspect.signature(lambda a, b=0: 0))) == verdict


@each_release
def test_every_call_still_fits(release):
    then, now = surface_of(release)["calls"], stored.signatures()
    assert then.keys() - now.keys() == set()
    assert [path for path, old in then.items() if old and not (now[path] and accepts(now[path], old))] == []


@each_release
def test_every_flag_remains(release):
    now = stored.flags()
    for command, flags in surface_of(release)["flags"].items():
        assert set(flags) <= set(now[command])


@each_release
@pytest.mark.parametrize("scheme", stored.SCHEMES)
def test_stored_models_give_what_they_gave(release, scheme):
    expected, file = np.load(release / "expected.npz"), release / f"{scheme}.onnx"
    pickled = pickle.loads(lzma.decompress((release / f"{scheme}.pickle.xz").read_bytes()))
    net, tuned = stored.Classifier(scheme), sonnx.SONNXModel(file)
    assert int(net.load_states(release / f"{scheme}.zip")["epoch"].data) == 7
    tuned.load_states(release / f"{scheme}.tuned.zip")
    runs = [rep.run([stored.IMAGES])[0] for rep in (sonnx_q.prepare(file), pickled["rep"])]
    for got in stored.scores(net), *runs:
        assert distance([got], [expected[scheme]]) < 1e-5
    for got in stored.scores(tuned), stored.scores(pickled["tuned"]):
        assert distance([got], [expected[f"{scheme} tuned"]]) < 1e-5
    assert distance([expected[scheme]], [expected[f"{scheme} tuned"]]) > 0.01


@each_release
def test_a_calibration_cache_reads_as_it_was_written(release):
    assert qdq_utils.read_calibration_cache(release / "calibration.cache") == stored.SCALES
