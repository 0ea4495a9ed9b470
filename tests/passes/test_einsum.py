import random

import numpy as np
import pytest

import sonnx_q
from tests.ops.cases import normal
from tests.runtime.plans import graph, kernels_of

SIZES = {"a": 2, "b": 3, "c": 1, "d": 4, "e": 5}


def kernels_for(equation, shapes, constant=None, dynamic=False):
    arrays = {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(zip("xw", shapes, strict=True))}
    expected = np.einsum(equation, *arrays.values())
    weights = {constant: arrays.pop(constant)} if constant else {}
    rep = sonnx_q.prepare(
        graph(f'y = Einsum <equation = "{equation}"> (x, w)', arrays, weights, dynamic=dynamic)
    )
    np.testing.assert_allclose(rep.run(arrays)[0], expected, 1e-5, 1e-5, err_msg=equation, strict=True)
    return kernels_of(rep, arrays)


def test_random_equations_match_numpy():
    rng, native = random.Random(0), 0
    for _ in range(300):
        terms = ["".join(rng.sample(list(SIZES), rng.randint(2, 4))) for _ in range(2)]
        kept = [axis for axis in SIZES if "".join(terms).count(axis) in (1, rng.choice([1, 1, 2]))]
        result = "".join(rng.sample(kept, max(len(kept) - (rng.random() < 0.1), 0)))
        sizes = SIZES | ({rng.choice("ab"): 0} if rng.random() < 0.2 else {})
        shapes = [[sizes[axis] for axis in term] for term in terms]
        equation = f"{','.join(terms)}->{result}"
        native += "python" not in kernels_for(equation, shapes, rng.choice([None, "x", "w"]))
    assert native > 100


@pytest.mark.parametrize(
    ("equation", "shapes", "constant", "kernel"),
    [
        ("bij,bjk->bik", [(2, 3, 4), (1, 4, 5)], None, "matmul"),
        ("ij,jk", [(3, 4), (4, 5)], "w", "linear float32"),
        ("oi,bti->bto", [(6, 4), (2, 3, 4)], "x", "linear float32"),
        ("ij,jk->ik", [(3, 1), (4, 5)], None, "python"),
        ("ii,ij->j", [(3, 3), (3, 5)], None, "python"),
    ],
)
def test_which_kernel_takes_it(equation, shapes, constant, kernel):
    assert kernels_for(equation, shapes, constant) == [kernel]
