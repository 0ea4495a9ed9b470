"""Single layers of expert and hybrid decoders, with random weights, beside ONNX Runtime.

python -m benchmarks.decoder_layers [experts] [bnb4] [linear_attention]
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.engines import ENGINES, Run
from benchmarks.inputs import Feed
from sonnx_q.formats.dtypes import Array

THREADS, ROUNDS = os.cpu_count() or 1, 3
_random = np.random.default_rng(0)
Layer = tuple[onnx.NodeProto, dict[str, Array], Callable[[int], Feed]]
"""A node, its weights, and a feed of so many tokens."""


def _normal(*shape: int) -> Array:
    return _random.standard_normal(shape, np.float32)


def _node(op_type: str, inputs: str, outputs: str = "y", **attributes: Any) -> onnx.NodeProto:
    return helper.make_node(
        op_type, inputs.split(","), outputs.split(","), domain="com.microsoft", **attributes
    )


def experts(exact: bool) -> Layer:
    """Qwen3-30B-A3B's sizes, with half as many experts."""
    count, hidden, inner, weights = 64, 2048, 768, {}
    for name, n, k in ("1", 2 * inner, hidden), ("2", hidden, inner):
        weights["w" + name] = _random.integers(0, 256, (count, n, k // 2), np.uint8)
        weights["s" + name] = (_normal(count, n, k // 32) / 512).astype(np.float16).astype(np.float32)
    options = {"activation_type": "swiglu", "swiglu_fusion": 1, "accuracy_level": 0 if exact else 4}
    node = _node("QMoE", "x,r,w1,s1,,w2,s2", k=8, block_size=32, **options)  # type: ignore[arg-type]
    return node, weights, lambda tokens: {"x": _normal(tokens, hidden), "r": _normal(tokens, count)}


def bnb4(exact: bool) -> Layer:
    k, n = 4096, 11008
    weights = {"w": _random.integers(0, 256, k * n // 2, np.uint8), "s": np.abs(_normal(k * n // 64))}
    node = _node("MatMulBnb4", "x,w,s", K=k, N=n, block_size=64, quant_type=1)
    return node, weights, lambda tokens: {"x": _normal(tokens, k)}


def linear_attention(exact: bool) -> Layer:
    """Qwen3.5's gated delta rule: 16 key heads and 32 value heads of 128."""

    def feed(tokens: int) -> Feed:
        q, k, v, g, b = (_normal(1, tokens, width) for width in (2048, 2048, 4096, 32, 32))
        return {"q": q, "k": k / 12, "v": v, "s": _normal(1, 32, 128, 128), "g": -abs(g) / 9, "b": abs(b) / 4}

    return _node("LinearAttention", "q,k,v,s,g,b", "y,t", q_num_heads=16, kv_num_heads=32), {}, feed


def _engines(layer: Layer, exact: bool, path: Path) -> Iterator[Run]:
    node, weights, feed = layer
    one, two = feed(1), feed(2)
    inputs = [
        helper.make_tensor_value_info(
            name, 1, [n if n == m else "tokens" for n, m in zip(x.shape, two[name].shape, strict=True)]
        )
        for name, x in one.items()
    ]
    stored = [numpy_helper.from_array(w, name) for name, w in weights.items()]
    graph = helper.make_graph(
        [node], "layer", inputs, [onnx.ValueInfoProto(name=y) for y in node.output], stored
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(node.domain, 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return (ENGINES[name](str(path), THREADS, exact) for name in ("sonnx_q", "ONNX Runtime"))


def _seconds(run: Run, feeds: list[Feed]) -> Iterator[float]:
    time.sleep(0.1)  # until the other engine's threads have stopped spinning
    for feed in feeds:
        start = time.perf_counter()
        run(feed)
        yield time.perf_counter() - start


def main(names: list[str]) -> None:
    print(
        "| Layer | Precision | Tokens | sonnx_q, ms | ONNX Runtime, ms | Ratio |\n|---|---|---|---|---|---|"
    )
    for make, exact in (experts, True), (experts, False), (bnb4, True), (linear_attention, True):
        if names and make.__name__ not in names:
            continue
        with tempfile.TemporaryDirectory() as folder:
            runs = list(_engines(layer := make(exact), exact, Path(folder, "layer.onnx")))
        for tokens, repeats in (1, 30), (512, 1):
            feeds = [layer[2](tokens) for _ in range(repeats)]  # each chooses other experts
            rounds = [[statistics.median(_seconds(run, feeds)) for run in runs] for _ in range(ROUNDS)]
            ours, theirs = 1e3 * np.median(rounds, 0)
            cells = (
                make.__name__,
                "exact" if exact else "fast",
                tokens,
                f"{ours:.3g}",
                f"{theirs:.4g}",
                f"{theirs / ours:.1f}",
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
