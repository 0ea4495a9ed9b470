"""Time and memory of the weight rewrites, and the error of mixed precision. Linux only.

python -m benchmarks.graph_tools                       # exits with 1 if a rewrite is over its bound
python -m benchmarks.graph_tools model.onnx feed.npz   # converts that model to fp16 and to bf16
"""

import argparse
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import sonnx_q
from sonnx_q.autocast import convert_to_mixed_precision
from sonnx_q.quantization.qdq_utils import fp4qdq_to_2dq, qdq_to_dq

SIDE, REPEATS = 4096, 5
MOST_TIMES, MOST_MEGABYTES = 5, 150
CASES = {"fp4qdq_to_2dq": None, "qdq_to_dq int8": TensorProto.INT8, "qdq_to_dq fp8": TensorProto.FLOAT8E4M3FN}


def linear_model(codes: int | None) -> onnx.ModelProto:
    """A Gemm whose weight is behind a Q/DQ pair with such codes, or else behind an FP4 marker."""
    weights = {"w": np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)}
    nodes = [helper.make_node("TRT_FP4QDQ", ["w"], ["d"], domain="trt", block_size=16)]
    if codes is not None:
        weights["s"] = np.abs(weights["w"]).max(1) / (127 if codes == TensorProto.INT8 else 448)
        weights["z"] = np.zeros(SIDE, helper.tensor_dtype_to_np_dtype(codes))
        nodes = [
            helper.make_node("QuantizeLinear", ["w", "s", "z"], ["q"], axis=0),
            helper.make_node("DequantizeLinear", ["q", "s", "z"], ["d"], axis=0),
        ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, SIDE]) for name in "xy")
    nodes.append(helper.make_node("Gemm", ["x", "d"], ["y"], transB=1))
    graph = helper.make_graph(
        nodes, "g", [x], [y], [numpy_helper.from_array(w, n) for n, w in weights.items()]
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 20), helper.make_opsetid("trt", 1)]
    )


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def seconds(work: Callable[[onnx.ModelProto], object], model: onnx.ModelProto) -> float:
    start = time.perf_counter()
    work(model)
    return time.perf_counter() - start


def measure(codes: int | None) -> tuple[float, float, float]:
    """Median seconds of the rewrite and of reading and copying the weight, and the most extra memory."""
    rewrite, rows = fp4qdq_to_2dq if codes is None else qdq_to_dq, []
    for _ in range(REPEATS):
        model = linear_model(codes)
        baseline = seconds(lambda m: numpy_helper.to_array(m.graph.initializer[0]).copy(), model)
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
        before = megabytes("VmRSS")
        rows.append((seconds(rewrite, model), baseline, megabytes("VmHWM") - before))
    took, baselines, extra = zip(*rows, strict=True)
    return statistics.median(took), statistics.median(baselines), max(extra)


def report_rewrites() -> bool:
    holds = True
    print(f"{SIDE} x {SIDE} float32; bounds: {MOST_TIMES} times to_array plus a copy, {MOST_MEGABYTES} MB")
    for name, codes in CASES.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # no case reuses another's memory
            took, baseline, extra = fresh.submit(measure, codes).result()
        print(
            f"{name:16}{took * 1e3:6.0f} ms {took / baseline:5.1f} x {baseline * 1e3:.0f} ms {extra:6.0f} MB"
        )
        holds &= took <= MOST_TIMES * baseline and extra < MOST_MEGABYTES
    return holds


def report_conversion(path: str, feed_path: str) -> None:
    feed = dict(np.load(feed_path))
    wanted = sonnx_q.prepare(path).run(feed)
    for low in ("fp16", "bf16"):
        reasons: dict[str, str] = {}
        model = convert_to_mixed_precision(path, low, True, feed, reasons=reasons)
        onnx.checker.check_model(model, full_check=True)
        got = sonnx_q.prepare(model).run(feed)
        errors = [
            np.linalg.norm(y - want) / np.linalg.norm(want) for y, want in zip(got, wanted, strict=True)
        ]
        print(
            f"{low}: {model.ByteSize() / 1e6:.0f} MB, {len(reasons)} nodes kept in float32, "
            f"relative L2 error {np.max(errors):.1e} (worst output)"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("feed", nargs="?")
    arguments = parser.parse_args()
    if arguments.model is None:
        sys.exit(not report_rewrites())
    if arguments.feed is None:
        parser.error("a model needs a feed")
    report_conversion(arguments.model, arguments.feed)


if __name__ == "__main__":
    main()
