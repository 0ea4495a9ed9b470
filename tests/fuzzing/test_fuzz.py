import pytest

import sonnx_q
from tests.fuzzing.fuzz import assert_alike, by_definition_of_live_nodes, fuzz, reads, runs
from tests.fuzzing.seeds import SEEDS


@pytest.mark.parametrize(("model", "feed"), SEEDS)
def test_the_seeds_are_sound(model, feed):
    assert_alike(sonnx_q.run_model(model, feed)[0], by_definition_of_live_nodes(model, feed)[0])


@pytest.mark.parametrize("target", [runs, reads])
def test_changed_files(target):
    assert 0.1 < fuzz(target, 0, 1200) < 0.9
