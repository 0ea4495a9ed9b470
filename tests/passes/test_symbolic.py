"""Whatever inference claims of sizes and entries must hold in every run, empty tensors included."""

import math
import random

import numpy as np
import pytest

import sonnx_q
from sonnx_q.graph.shapes import entries_of, sizes_of
from sonnx_q.graph.source import Source
from sonnx_q.ops.interpreter import Interpreter
from sonnx_q.passes.normalize import normalize
from tests.runtime.spellings import Writer


def random_shape_arithmetic(seed):
    rng, g = random.Random(seed), Writer(21)
    tensors = ["x"]

    def entry():
        own = g.Slice(g.Shape(rng.choice(tensors)), [axis := rng.randrange(2)], [axis + 1])
        return rng.choice(
            [
                lambda: own,
                lambda: own,
                lambda: [rng.choice([0, 1, 2, 4])],
                lambda: g.Mul(own, rng.choice([2, own])),
                lambda: g.Div(g.Mul(own, 4), rng.choice([2, 3])),
                lambda: g.Cast(g.Cast(own, to=6), to=7),
                lambda: g.Where(g.Equal(own, rng.choice([-1, 2])), [1], own),
            ]
        )()

    def reshaped(x):
        target = [entry() for _ in range(rng.randint(1, 2))]
        target.insert(rng.randint(0, len(target)), [-1])
        return g.Reshape(x, g.Concat(*target, axis=0), allowzero=int(rng.random() < 0.2))

    moves = [
        reshaped,
        reshaped,
        lambda x: g.Expand(g.Unsqueeze(x, [0]), g.Concat(entry(), [1], [1], [1], axis=0)),
        lambda x: g.Slice(x, [0], entry(), [rng.randrange(-1, 2)]),
        lambda x: g.Unsqueeze(g.Range(0, g.Squeeze(entry()), 1), [0]),
    ]
    for _ in range(3):
        tensors.append(rng.choice(moves)(rng.choice(tensors)))
    return g.model({"x": np.zeros((1, 1, 4), np.float32)}, tensors[-1])[0]


def assert_claims_hold(claims):
    """Pairs of what was inferred and what was found. A product is checked once its factors are known."""
    bound = {}
    for claimed, found in sorted(claims, key=lambda pair: "*" in str(pair[0])):
        if isinstance(claimed, str):
            factors = claimed.split("*")
            if len(factors) == 1:
                bound.setdefault(claimed, found)
            claimed = math.prod(int(f) if f.isdigit() else bound[f] for f in factors)
        assert claimed in (None, found)


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_inferred_sizes_and_entries_hold(first):
    checked = 0
    for seed in range(first, first + 40):
        try:
            graph = normalize(Source(random_shape_arithmetic(seed)).model())
        except sonnx_q.InvalidModelError:
            continue
        values = [*graph.inputs, *(y for node in graph for y in node.outputs)]
        for sizes in (2, 3, 4), (0, 2, 4), (2, 0, 4), (1, 2, 4):
            try:
                arrays = Interpreter().evaluate(list(graph), {graph.inputs[0]: np.zeros(sizes, "f")}, values)
            except sonnx_q.InputError:
                continue
            claims = []
            for value, array in zip(values, arrays, strict=True):
                claims += zip(sizes_of(value), array.shape, strict=True)
                if (entries := entries_of(value)) is not None:
                    claims += zip(entries.flat, array.reshape(-1).tolist(), strict=True)
            assert_claims_hold(claims)
            checked += 1
    assert checked > 40


def test_a_size_of_minus_one_is_what_remains():
    g = Writer(21)
    matrices = g.Mul(g.Shape("x", end=1), 4)
    heads = g.Reshape("x", g.Concat(g.Shape("x", end=2), [-1], [8], axis=0))
    merged = g.Reshape(heads, g.Concat(matrices, [-1], [8], axis=0))
    graph = normalize(Source(g.model({"x": np.zeros((2, 3, 32), np.float32)}, heads, merged)[0]).model())
    batch, tokens, _ = sizes_of(graph.inputs[0])
    assert [sizes_of(y) for y in graph.outputs] == [(batch, tokens, 4, 8), (f"4*{batch}", tokens, 8)]
