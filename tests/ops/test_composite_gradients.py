"""The composites that train whole, against their decompositions."""

import numpy as np
import onnx_ir as ir
import pytest

from sonnx_q import autograd
from sonnx_q.eager.backward import gradients
from sonnx_q.eager.interpreter import TapeInterpreter
from sonnx_q.eager.tape import differentiating
from sonnx_q.eager.tensor import Tensor, call
from sonnx_q.formats.dtypes import onnx_type
from sonnx_q.graph.nodes import make_attributes
from sonnx_q.kernels import kernel
from sonnx_q.kernels.dispatch import dispatch_threshold
from sonnx_q.ops.registry import INTERNAL
from sonnx_q.passes.decompose import decomposed
from tests.ops.cases import Case, ints, normal, table


def sdpa(queries, keys, *others, heads=(4, 2), sizes=(16, 16), batches=(2, 2), **attributes):
    q = normal(batches[0], queries, heads[0], sizes[0]).swapaxes(1, 2)
    k, v = (normal(batches[1], heads[1], keys, size, seed=i + 1) for i, size in enumerate(sizes))
    return Case("SDPA", q, k, v, *others, domain=INTERNAL, **{"grouped": 1} | attributes)


def ends(queries, past=0):
    return np.arange(queries)[:, None] + past + 1


HOLES = np.where(normal(2, 1, 60, 70) > 0, 0, -np.inf).astype(np.float32)
HOLES[1, :, 7] = -np.inf
CASES = [
    Case(
        "LowRank",
        normal(2, 30, 70),
        normal(70, 3),
        normal(3, 90),
        normal(2, 30, 90),
        domain=INTERNAL,
        scale=0.5,
    ),
    Case("LowRank", normal(7), normal(7, 1), normal(1, 5), domain=INTERNAL, scale=2.0),
    Case("KVAppend", normal(2, 3, 5, 4), normal(2, 3, 2, 4), ints(5, 1), ints(7), domain=INTERNAL),
    Case("KVAppend", normal(2, 3, 9, 4), normal(2, 3, 2, 4), ints(0, 4), ints(6), domain=INTERNAL),
    Case("KVAppend", normal(1, 3, 0, 4), normal(1, 3, 2, 4), ints(0), ints(2), domain=INTERNAL),
    sdpa(5, 7),
    sdpa(1, 1, sizes=(1, 1), heads=(1, 1)),
    sdpa(130, 130, None, ends(130), sizes=(64, 64), scale=0.2),
    sdpa(53, 150, ends(53, 97) - 20, ends(53, 97), sizes=(7, 101)),
    sdpa(20, 37, None, ints(37, 3).reshape(2, 1, 1, 1), normal(4, 1, 1), softcap=1.5),
    sdpa(20, 37, None, None, None, normal(37), normal(4, 20, 37), heads=(4, 1), grouped=0),
    sdpa(9, 11, None, None, None, normal(9, 1), batches=(2, 1), softcap=2.0),
    sdpa(9, 11, batches=(1, 2), heads=(1, 3), grouped=0),
    sdpa(60, 70, None, None, None, HOLES, empty_rows="zero_if_masked"),
    sdpa(60, 70, None, ends(60, -50), empty_rows="zero_if_masked"),
    Case("Rotate", normal(2, 3, 5, 12), normal(2, 1, 5, 6), normal(2, 1, 5, 6, seed=1), domain=INTERNAL),
    Case(
        "Rotate",
        normal(2, 3, 5, 12),
        normal(2, 1, 5, 4),
        normal(5, 4),
        domain=INTERNAL,
        width=8,
        interleaved=1,
    ),
]


def whole(case, xs):
    return call(case.op_type, *xs, domain=INTERNAL, **case.attributes)


def in_parts(case, xs):
    values = [None if x is None else ir.val("x", onnx_type(x.data.dtype), x.shape) for x in xs]
    node = ir.Node(INTERNAL, case.op_type, values, make_attributes(case.attributes), outputs=[ir.val("y")])
    scope = {value: x for value, x in zip(values, xs, strict=True) if x is not None}
    return TapeInterpreter().run(decomposed(node, values), scope)[0]


def value_and_gradients(compute, case, dtype):
    xs = [
        Tensor(data=x.astype(dtype), stores_grad=True) if getattr(x, "dtype", None) == np.float32 else x
        for x in case.inputs
    ]
    xs = [Tensor(data=x) if isinstance(x, np.ndarray) else x for x in xs]
    with differentiating():
        y = compute(case, xs)
    found = gradients(y, normal(*y.shape, seed=9))
    return [y.data, *(found[id(x)].data for x in xs if x is not None and x.stores_grad)]


def assert_as_decomposed(case, dtype, error):
    actual, expected = (
        value_and_gradients(whole, case, dtype),
        value_and_gradients(in_parts, case, np.float64),
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (dtype, theirs.shape)
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, 0, error * np.abs(theirs).max(initial=1))


@table(*CASES, sdpa(0, 3), sdpa(3, 0))
@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-7), (np.float32, 5e-6), (np.float16, 5e-3)])
def test_the_definitions(case, dtype, error):
    with dispatch_threshold(np.inf):
        assert_as_decomposed(case, dtype, error)


@table(*CASES)
def test_the_kernels(case, isa):
    with dispatch_threshold(0):
        assert_as_decomposed(case, np.float32, 5e-6)


def test_a_layer_is_one_step_each_way_with_the_same_bits_on_any_threads(monkeypatch):
    kinds, many, results = [], kernel.Kernel.many, []

    def noted(self, *operands, **options):
        outputs = many(self, *operands, **options)
        kinds.append(self.kind)
        return outputs

    monkeypatch.setattr(kernel.Kernel, "many", noted)
    for threads in ("1", "3"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        xs = [Tensor(data=normal(2, 4, 130, 64, seed=seed), stores_grad=True) for seed in range(3)]
        xs += [Tensor(data=normal(64, seed=seed), stores_grad=True) for seed in range(2)]
        with differentiating():
            y = autograd.layer_norm(autograd.attention(*xs[:3], is_causal=True), *xs[3:])
        found = gradients(y, normal(*y.shape))
        results.append([found[id(x)].data for x in xs])
    assert kinds == ["attention", "normalize", "normalize_gradient", "attention_gradient"] * 2
    np.testing.assert_equal(*results)
