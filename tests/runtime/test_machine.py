"""Results owe nothing to the instruction set, the threads or the caller's floating-point mode."""

import ctypes
import ctypes.util
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

import sonnx_q
from sonnx_q.kernels import cores
from tests.ops.cases import ints, normal
from tests.runtime.plans import assert_same_bits, check, graph

BLOCK = """
    n = LayerNormalization(x, gain)
    q = MatMul(n, u)
    t = Transpose <perm = [0, 2, 1]> (n)
    s = MatMul(q, t)
    p = Softmax(s)
    a = MatMul(p, n)
    h = MatMul(a, w)
    g = Gelu(h)
    y = Softmax(g)
"""
FEED = {"x": normal(3, 70, 150)}
WEIGHTS = {"gain": normal(150), "u": normal(150, 150, seed=1) / 99, "w": normal(150, 1100, seed=2) / 12}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")


def v1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, np.inf),
        ({"cpu.max": "max 100000"}, np.inf),
        ({"a/cpu.max": "150000 100000", "a/b/cpu.max": "400000 100000"}, 1.5),
        (v1(".", "-1"), np.inf),
        (v1(".", "300000"), 3),
        (v1(".", "-1") | v1("c", "250000") | v1("c/d:e", "400000"), 2.5),
        (v1("c/d:e", "50000") | v1("other", "10000"), 0.5),
    ],
)
def test_the_cpu_quota_of_a_control_group(tmp_path, files, quota):
    write(tmp_path, files | {"self": "5:cpu,cpuacct:/c/d:e\n3:cpuset:/other\n0::/a/b"})
    assert cores.cpu_quota(tmp_path, tmp_path / "self") == quota


@pytest.mark.parametrize(("allowed", "threads"), [({0, 1, 2, 3}, 2), ({0, 2}, 1), ({0, 1, 7}, 3)])
def test_the_default_is_one_thread_for_each_physical_core(tmp_path, monkeypatch, allowed, threads):
    write(tmp_path, {f"cpu{i}/topology/thread_siblings_list": f"{i % 2},{i % 2 + 2}" for i in range(4)})
    monkeypatch.setattr(cores, "core_of", lambda cpu, core_of=cores.core_of: core_of(cpu, tmp_path))
    monkeypatch.setattr(cores, "cpu_quota", lambda: np.inf)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
    assert cores.default_threads() == threads


def test_a_transformer_block_has_the_same_bits_on_every_target(isa):
    check(BLOCK, FEED, WEIGHTS)


@pytest.mark.parametrize("width", [1, 3, 15, 17, 63, 64, 100, 8200])
def test_sums_along_a_row_have_the_same_bits_on_every_target(isa, width):
    text = "y = ReduceMean(x, axes) \n z = Softmax(x) \n n = RMSNormalization(x, gain)"
    check(text, {"x": normal(5, width)}, {"axes": ints(1), "gain": normal(width)}, outputs=("y", "z", "n"))


@pytest.mark.parametrize("scale", [1.0, 2.0**-126], ids=["normal", "subnormal"])
def test_a_multiply_add_rounds_once(isa, scale):
    """c + a b lies just short of halfway between two floats; in double, it is exactly halfway."""
    c, ulp = (1.0, 2.0**-23) if scale == 1 else (scale / 2, scale * 2.0**-23)
    c, a, b = c + ulp, 2.0**-40 * (1 + 2.0**-23), ulp * 2.0**39 * (1 - 2.0**-23)
    assert Fraction(c) + Fraction(a) * Fraction(b) < c + a * b == c + ulp / 2
    feed, weights = {"x": np.float32([[c, a]])}, {"w": np.float32([[1], [b]])}
    assert sonnx_q.prepare(graph("y = MatMul(x, w)", feed, weights)).run(feed)[0] == np.float32(c)


def test_callers_share_sixteen_threads():
    model = graph(BLOCK, FEED, WEIGHTS)
    expected = sonnx_q.prepare(model, threads=1).run(FEED)
    reps = [sonnx_q.prepare(model, threads=threads) for threads in (16, 16, 5, 2)]
    with ThreadPoolExecutor(len(reps)) as callers:
        for results in callers.map(lambda rep: rep.run(FEED), reps * 6):
            assert_same_bits(results, expected)


def run_with_flush_to_zero():
    libm, mode = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    feed, weights = {"x": np.full(1 << 20, 1e-20, np.float32)}, {"c": np.float32(2.0**-70)}
    model = graph("s = Mul(x, x) \n k = Mul(c, c) \n y = Add(s, k)", feed, weights)
    expected = [feed["x"] * feed["x"] + weights["c"] * weights["c"]]
    assert expected[0].all()
    libm.fegetenv(mode)
    word, bits = (7, 0x8040) if platform.machine() == "x86_64" else (0, 1 << 24)
    mode[word] |= bits
    libm.fesetenv(mode)
    rep = sonnx_q.prepare(model, threads=4)
    for _ in range(5):
        assert rep.run(feed)[0].tobytes() == expected[0].tobytes()
    assert not (feed["x"] * feed["x"]).view(np.int32).any(), "the caller has its own mode back"


@pytest.mark.skipif(sys.platform != "linux", reason="it knows glibc's fenv_t")
def test_the_callers_flush_to_zero_changes_nothing():
    """In a new process, so that the workers are started by a thread that has the flag."""
    call = "from tests.runtime.test_machine import run_with_flush_to_zero as run; run()"
    subprocess.run([sys.executable, "-c", call], check=True)
