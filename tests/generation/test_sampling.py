import numpy as np
import pytest

from sonnx_q import InputError
from sonnx_q.generation.sampling import Sampling

SHARES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"temperature": 1, "top_k": 9}, SHARES),
        ({"temperature": 1, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"temperature": 1, "top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),  # 0.65 of 0.85
        ({"temperature": 1, "min_p": 0.2}, [0.1, 0.4, 0, 0.25, 0.2]),
        ({"temperature": 1, "repetition_penalty": 2}, [0.1, 0.16, 0.05, 0.25, 0.2]),  # its logit is negative
    ],
)
def test_tokens_are_drawn_by_their_weights(settings, weights):
    sampling, random, shares = Sampling(**settings), np.random.default_rng(0), weights / np.sum(weights)
    drawn = [sampling.token(np.log(SHARES, dtype="f"), [1, 1], random) for _ in range(3000)]
    counts = np.bincount(drawn, minlength=5)
    assert np.all(np.abs(counts - 3000 * shares) <= 4 * np.sqrt(3000 * shares * (1 - shares)))


@pytest.mark.parametrize("seed", range(20))
def test_the_nucleus_is_what_a_whole_sort_gives(seed):
    random = np.random.default_rng(seed)
    logits, top_p = random.normal(0, random.uniform(0, 6), 2000).astype("f"), random.uniform()
    order = np.argsort(-logits)
    shares = np.exp(logits[order].astype(float))
    wanted = order[np.cumsum(shares) - shares < top_p * shares.sum()]
    assert Sampling(temperature=1, top_p=top_p).candidates(logits)[0].tolist() == wanted.tolist()


def test_a_penalty_divides_a_positive_logit():
    logits = np.float32([3, 2.1, 0])
    assert [Sampling(penalty).token(logits, [0], None) for penalty in (1.4, 1.5)] == [0, 1]


@pytest.mark.parametrize("logits", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]])
def test_logits_that_are_no_distribution(logits):
    with pytest.raises(InputError, match="largest logit"):
        Sampling().token(np.float32(logits), [0], None)
