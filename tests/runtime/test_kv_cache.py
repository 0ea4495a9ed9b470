"""KV caches that grow in place, and what reads them."""

import subprocess
import sys

import numpy as np
import pytest

from sonnx_q.compiler.pipeline import optimized
from sonnx_q.compiler.registry import Lowering
from sonnx_q.graph.source import Source
from sonnx_q.kernels.machine import KvCache
from sonnx_q.runtime.program import Program
from sonnx_q.runtime.weights import SharedWeights
from tests.ops.cases import Case, normal
from tests.runtime.plans import assert_same, by_definition, graph

APPEND = "y = Concat <axis = 2> (past, new)"
APPEND_IN_IF = """y = If (go) <then_branch = a () => (z) {z = Concat <axis = 2> (past, new)}, \
else_branch = b () => (w) {w = Identity(new)}>"""


def program_of(model):
    for value in model.graph.input:
        dims = value.type.tensor_type.shape.dim
        if len(dims) in (3, 4):
            dims[len(dims) - 2].Clear()
    weights = SharedWeights(2)
    return Program(Lowering(optimized(Source(model).model()), fast=False), weights), weights.engine


def halved(x):
    return x.astype(np.float16).astype(np.float32)


def group_query_attention(batch, heads=4, size=16, dtype=np.float32, **options):
    """Its inputs are the packed tokens, the two caches, each sequence's last position, and the total."""
    past = [normal(batch, 2, 7, size).astype(dtype)] * 2
    tokens = normal(batch, 1, (heads + 4) * size).astype(dtype)
    given = tokens, None, None, *past, np.full(batch, 7, np.int32), np.int32(8)
    options |= {"num_heads": heads, "kv_num_heads": 2}
    return Case("GroupQueryAttention", *given, domain="com.microsoft", outputs=3, **options).model()


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("text", [APPEND, APPEND_IN_IF])
def test_a_cache_grows_in_place_and_can_be_rewound(text, narrow):
    tokens, go = halved(normal(2, 3, 1200, 8)), np.array(True)
    program, engine = program_of(graph(text, {"past": tokens, "new": tokens, "go": go}))
    cache, addresses = KvCache(engine, tokens[:, :, :0], 2, narrow), set()
    for i in range(0, 1200, 3):
        [cache] = program.run([cache, tokens[:, :, i : i + 3], go])
        addresses.add(cache.view().ctypes.data)
    assert len(addresses) == 2  # it was full once
    assert cache.view().dtype == (np.float16 if narrow else np.float32)
    np.testing.assert_array_equal(cache.array(), tokens, strict=True)
    [cache] = program.run([cache.prefix(10), -tokens[:, :, :2], go])
    np.testing.assert_array_equal(cache.array(), np.concatenate([tokens[:, :, :10], -tokens[:, :, :2]], 2))


@pytest.mark.parametrize("narrow", [False, True])
def test_two_appends_to_one_past_leave_each_other_alone(narrow):
    a, b = halved(normal(1, 2, 1, 4)), normal(1, 2, 1, 4, seed=1)
    text = "y = Concat <axis = 2> (past, a) \n z = Concat <axis = 2> (past, b)"
    program, engine = program_of(graph(text, {"past": a, "a": a, "b": b}, outputs=("y", "z")))
    y, z = program.run([KvCache(engine, -a, 2, narrow), a, b])
    np.testing.assert_array_equal(y.array(), np.concatenate([-a, a], 2))
    np.testing.assert_array_equal(z, np.concatenate([-a, b], 2), strict=True)


def test_a_cache_that_passes_through_is_not_copied():
    x = normal(1, 2, 5, 4)
    program, engine = program_of(graph("y = Identity(x)", {"x": x}))
    cache = KvCache(engine, x, 2)
    assert np.shares_memory(program.run([cache])[0].view(), cache.view())


@pytest.mark.parametrize(
    "reader",
    [
        "z = Mul(y, y)",
        "z = Softmax(y)",
        "z = Transpose(y)",
        "z = Flatten(y)",
        "f = Flatten(y) \n z = Neg(f)",
        "z = Concat <axis = 1> (y, y)",
        "z = Concat <axis = 2> (new, y)",
        "z = Hardmax(y)",
        "t = Transpose(y) \n z = Asinh(t)",
        "z = Attention(new, y, y)",
        "z = Attention(y, new, new)",
        "z = Scan (y) <num_scan_inputs = 1, body = b (p) => (q) {q = Identity(p)}>",
    ],
)
def test_every_reader_of_a_narrow_cache_sees_float32(reader):
    feed = {"past": halved(normal(1, 2, 5, 16)), "new": halved(normal(1, 2, 3, 16, seed=1))}
    model = graph(f"{APPEND} \n {reader}", feed, outputs=("y", "z"))
    program, engine = program_of(model)
    y, z = program.run([KvCache(engine, feed["past"], 2, narrow=True), feed["new"]])
    assert y.view().dtype == np.float16
    assert_same(z, by_definition(model, feed)[1])


@pytest.mark.parametrize(("first", "later"), [(1, 7e4), (1, np.nan), (1, -np.inf), (0, 1e-6), (1e5, 1)])
def test_a_narrow_cache_widens_for_values_beyond_float16(first, later):
    past, new = halved(normal(1, 2, 3, 4)) * np.float32(first), np.full((1, 2, 1, 4), later, np.float32)
    program, engine = program_of(graph(APPEND, {"past": past, "new": new}))
    before = KvCache(engine, past, 2, narrow=True)
    [after] = program.run([before, new])
    np.testing.assert_array_equal(after.view(), np.concatenate([past, new], 2), strict=True)
    np.testing.assert_array_equal(before.array(), past)


def test_each_sequence_of_a_batch_is_appended_to_at_its_own_end():
    model, feed = group_query_attention(batch=3)
    program, engine = program_of(model)
    caches = first = [KvCache(engine, feed[name], 2) for name in ("x3", "x4")]
    for seed, lengths in enumerate([(8, 3, 5), (9, 4, 6), (2, 10, 9), (3, 11, 1), (40, 4, 2), (5, 5, 5)]):
        feed |= {
            "x0": normal(3, 1, 128, seed=seed),
            "x5": np.int32(lengths) - 1,
            "x6": np.array(max(lengths), np.int32),
        }
        y, *caches = program.run([feed["x0"], *caches, feed["x5"], feed["x6"]])
        expected, feed["x3"], feed["x4"] = by_definition(model, feed)
        assert_same(y, expected)
        for cache, start, name in zip(caches, first, ("x3", "x4"), strict=True):
            np.testing.assert_array_equal(cache.view(), feed[name])
            assert np.shares_memory(cache.view(), start.view())


def test_a_past_that_is_read_again_is_not_overwritten():
    model, feed = group_query_attention(batch=2)
    model.graph.output.append(model.graph.input[1])
    program, engine = program_of(model)
    caches = [KvCache(engine, feed[name], 2) for name in ("x3", "x4")]
    *_, past = program.run([feed["x0"], *caches, np.int32([7, 2]), feed["x6"]])
    np.testing.assert_array_equal(past.view(), feed["x3"])


def test_nan_in_a_cache_spoils_the_queries_that_its_window_excludes_too():
    """As 0 x NaN does in the definition, so the cache must remember that it has one."""
    model, feed = group_query_attention(batch=1, local_window_size=4)
    feed |= {"x3": normal(1, 2, 200, 16), "x4": normal(1, 2, 200, 16, seed=1)}
    feed["x4"][0, 0, 3, 5] = np.nan
    feed |= {"x5": np.int32([200]), "x6": np.array(201, np.int32)}
    program, engine = program_of(model)
    caches = [KvCache(engine, feed[name], 2) for name in ("x3", "x4")]
    assert_same(program.run([feed["x0"], *caches, feed["x5"], feed["x6"]])[0], by_definition(model, feed)[0])


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"heads": 2},
        {"heads": 6, "size": 80},
        {"heads": 28, "size": 32, "softcap": 3.0},
        {"size": 24, "local_window_size": 100},
        {"size": 64, "local_window_size": 140, "smooth_softmax": 1},
        {"dtype": np.float16},
    ],
)
def test_a_position_has_the_same_bits_alone_and_among_eight(options, narrow):
    model, feed = group_query_attention(batch=1, **options)
    program, engine = program_of(model)
    tokens = normal(1, 8, feed["x0"].shape[2]).astype(feed["x0"].dtype)

    def run(caches, seen, piece):
        total = np.array(seen + piece.shape[1], np.int32)
        y, *caches = program.run([piece, *caches, total[None] - 1, total])
        return y, caches

    for seen in (1, 124, 253, 1020):
        past = [normal(1, 2, seen, feed["x3"].shape[3], seed=i).astype(tokens.dtype) for i in (1, 2)]
        caches = start = [KvCache(engine, x, 2, narrow) for x in past]
        alone = []
        for i in range(8):
            y, caches = run(caches, seen + i, tokens[:, i : i + 1])
            alone.append(y)
        for count in (2, 5, 8):
            together, _ = run(start, seen, tokens[:, :count])
            np.testing.assert_array_equal(together, np.concatenate(alone[:count], 1))
        given = {"x0": tokens, "x3": past[0], "x4": past[1]}
        given |= {"x5": np.int32([seen + 7]), "x6": np.array(seen + 8, np.int32)}
        if not narrow:
            assert_same(together, by_definition(model, given)[0])


def peak_growth():
    """What one more token for 16 full caches in an If adds to the peak memory, as a share of their size."""
    names = [f"p{i}" for i in range(16)]
    results = ", ".join(f"z{name}" for name in names)
    body = " ".join(f"z{name} = Concat <axis = 2> ({name}, new)" for name in names)
    branches = ", ".join(f"{side}_branch = {side} () => ({results}) {{{body}}}" for side in ("then", "else"))
    outputs, new, go = [f"y{name}" for name in names], normal(1, 4, 1024, 256), np.array(True)
    feed = dict.fromkeys([*names, "new"], new) | {"go": go}
    program, engine = program_of(graph(f"{', '.join(outputs)} = If (go) <{branches}>", feed, outputs=outputs))
    caches = program.run([*(KvCache(engine, new[:, :, :0], 2) for _ in names), new, go])
    before = peak_bytes()
    grown = program.run([*caches, new[:, :, :1], go])
    after = peak_bytes()  # the comparisons take memory too, which ASan does not hand out again
    assert all(np.array_equal(cache.view()[:, :, :1024], new) for cache in (*caches, *grown))
    return (after - before) / (len(names) * new.nbytes)


def peak_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_growing_does_not_hold_all_caches_twice():
    script = f"from {__name__} import peak_growth; print(peak_growth())"
    assert float(subprocess.check_output([sys.executable, "-c", script])) < 0.4
