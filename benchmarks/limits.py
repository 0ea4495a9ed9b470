"""What a model must at least read and compute, and the rates of which this machine's hardware is capable."""

import ctypes
import math
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.inputs import Feed
from sonnx_q.graph.nodes import attributes_of
from sonnx_q.graph.source import Source
from sonnx_q.runtime.observe import Observer

_FILTER_POSITION = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
_RECURRENT = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM")


def work_of(path: Path, feed: Feed) -> tuple[int, int]:
    """The bytes of weights that are read whole, and the multiply-adds of all products."""
    graph, shapes = Source(path).model().graph, dict[str | None, tuple[int, ...]]()
    observer, stored = Observer(Source(path).model()), graph.initializers.values()
    shapes |= {x.name: tuple(x.const_value.shape.numpy()) for x in stored if x.const_value}
    shapes |= {name: np.shape(x) for name, x in observer.values(feed)}
    products = 0
    for node in graph:
        given = [shapes.get(x.name, ()) if x else () for x in node.inputs]
        results = math.prod(shapes.get(node.outputs[0].name, ()))
        if node.op_type in _FILTER_POSITION:
            products += results * math.prod(given[_FILTER_POSITION[node.op_type]][1:])
        elif node.op_type == "ConvTranspose":
            products += math.prod(given[0]) * math.prod(given[1][1:])
        elif node.op_type in ("MatMul", "MatMulInteger", "Gemm"):
            products += results * given[0][0 if attributes_of(node).get("transA") else -1]
        elif node.op_type in _RECURRENT:
            products += math.prod(given[0][:2]) * (math.prod(given[1]) + math.prod(given[2]))
    read = [x.const_value for x in stored if any(use.node.op_type != "Gather" for use in x.uses())]
    return sum(tensor.nbytes for tensor in read if tensor), products


@cache
def _peaks() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("peaks.cpp"), f"{folder}/peaks.so"
        options = ["-std=c++17", "-O2", "-march=native", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "g++"), *options, source, "-o", built], check=True)
        library = ctypes.CDLL(built)
    library.float32.restype = library.int8.restype = library.memory.restype = ctypes.c_int64
    return library


def _best_rate(work: Callable[[int], int], threads: int) -> float:
    """`work(thread)` says how much it did."""
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(4):
            start = time.perf_counter()
            rates.append(sum(pool.map(work, range(threads))) / (time.perf_counter() - start))
    return max(rates)


def bytes_per_second(threads: int) -> float:
    """Reading 1 GB, which no cache holds, in the way that suits the CPU best."""
    parts, read = np.ones((threads, 2**30 // threads), np.uint8), _peaks().memory

    def rate(streams: int, distance: int) -> float:
        sizes = [ctypes.c_int64(n) for n in (parts.shape[1], streams, distance)]
        return _best_rate(lambda thread: read(parts[thread].ctypes, *sizes), threads)

    return max(rate(streams, distance) for streams in (1, 2, 4) for distance in (0, 4096 // streams))


def products_per_second(threads: int, integers: bool) -> float:
    """The CPU's widest multiply-add, on registers alone."""
    loop = _peaks().int8 if integers else _peaks().float32
    return _best_rate(lambda _: loop(ctypes.c_int64(5_000_000)), threads)
