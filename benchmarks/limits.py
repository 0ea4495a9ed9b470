"""What a model must at least read and compute, and the best rates that this machine shows for each."""

import math
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

import sonnx_q
from benchmarks.workloads import Feed
from sonnx_q.formats.dtypes import Array, onnx_type
from sonnx_q.graph.nodes import attributes_of
from sonnx_q.graph.source import Source
from sonnx_q.runtime.observe import Observer

_WEIGHT_POSITION = {"MatMul": 1, "Gemm": 1, "Conv": 1, "MatMulInteger": 1, "QLinearConv": 3}


def work_of(path: Path, feed: Feed) -> tuple[int, int]:
    """The bytes of weights that are read whole, and the multiply-adds of all products."""
    observer, shapes = Observer(Source(path).model()), dict[str | None, tuple[int, ...]]()
    stored = observer.graph.initializers.values()
    shapes |= {x.name: tuple(x.const_value.shape.numpy()) for x in stored if x.const_value}
    shapes |= {name: np.shape(x) for name, x in observer.values(feed)}
    products = 0
    for node in observer.graph:
        if (position := _WEIGHT_POSITION.get(node.op_type)) and (weight := node.inputs[position]):
            sizes = shapes[weight.name]
            by_rows = "Conv" in node.op_type or attributes_of(node).get("transB")
            products += math.prod(shapes[node.outputs[0].name]) * (
                math.prod(sizes[1:]) if by_rows else sizes[-2]
            )
    read = [x.const_value for x in stored if any(use.node.op_type != "Gather" for use in x.uses())]
    return sum(tensor.nbytes for tensor in read if tensor), products


def _best_seconds(call: Callable[[], Any], repeats: int) -> float:
    starts = [time.perf_counter()]
    for _ in range(repeats):
        call()
        starts.append(time.perf_counter())
    return float(np.diff(starts).min())


def _product(op_type: str, x: Array, weights: Array, threads: int) -> Callable[[], Any]:
    node, given = (
        helper.make_node(op_type, ["x", "w"], ["y"]),
        helper.make_tensor_value_info("x", onnx_type(x.dtype), x.shape),
    )
    graph = helper.make_graph(
        [node], "limit", [given], [ValueInfoProto(name="y")], [numpy_helper.from_array(weights, "w")]
    )
    return partial(sonnx_q.prepare(helper.make_model(graph), threads=threads).run, [x])


@cache
def bytes_per_second(threads: int) -> float:
    """One row times 512 MB of float32, which no cache holds."""
    weights = np.ones((2048, 65536), np.float32)
    return weights.nbytes / _best_seconds(_product("MatMul", weights[:1, :2048].copy(), weights, threads), 20)


@cache
def products_per_second(threads: int, integers: bool) -> float:
    """A product that stays in the second-level cache, and whose rows are long."""
    op_type, left, right, depth = (
        ("MatMulInteger", "u1", "i1", 1024) if integers else ("MatMul", "f4", "f4", 256)
    )
    x, weights = np.ones((384 * threads, depth), left), np.ones((depth, 256), right)
    return len(x) * weights.size / _best_seconds(_product(op_type, x, weights, threads), 500)
