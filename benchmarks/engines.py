"""sonnx_q and its peers behind one interface, each in a process of its own."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple

import numpy as np

from benchmarks.inputs import Feed
from sonnx_q.formats.dtypes import Array

Run = Callable[[Feed], Sequence[Any]]
_ROUND_SECONDS = 0.3


def _sonnx_q(path: str, threads: int, exact: bool) -> Run:
    import sonnx_q

    return sonnx_q.prepare(path, threads=threads, precision="exact" if exact else "fast").run


def _onnxruntime(path: str, threads: int, exact: bool) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Unless told so, it rounds activations against 4-bit weights, and lets int8 sums saturate on AVX2.
    for key in ("qdq_matmulnbits_accuracy_level", "x64quantprecision") if exact else ():
        options.add_session_config_entry(f"session.{key}", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)


def _openvino(path: str, threads: int, exact: bool) -> Run:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # no usage reports
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    settings |= {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0} if exact else {}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feed: list(request.infer(feed, share_inputs=True).values())


ENGINES = {"sonnx_q": _sonnx_q, "ONNX Runtime": _onnxruntime, "OpenVINO": _openvino}


class Round(NamedTuple):
    seconds: float
    first_output: Array
    peak_megabytes: float


_loaded: list[tuple[Run, Feed]] = []


def _load(engine: str, path: str, threads: int, exact: bool, feed: Feed) -> float | None:
    start = time.perf_counter()
    try:
        _loaded.append((ENGINES[engine](path, threads, exact), feed))
    except Exception:  # the peers' errors have no common base
        if engine == "sonnx_q":
            raise
        return None
    return time.perf_counter() - start


def _round() -> Round:
    [(run, feed)] = _loaded
    first, times = np.array(run(feed)[0]), list[float]()
    while sum(times) < _ROUND_SECONDS:
        start = time.perf_counter()
        run(feed)
        times.append(time.perf_counter() - start)
    return Round(statistics.median(times), first, peak_megabytes())


def peak_megabytes() -> float:
    with open("/proc/self/status") as status:  # getrusage would count the parent's memory too
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


class Contender:
    """`load_seconds` is None if the engine cannot load the model."""

    def __init__(self, engine: str, path: str, threads: int, exact: bool, feed: Feed) -> None:
        self._process = ProcessPoolExecutor(1, get_context("spawn"))
        self.load_seconds = self._process.submit(_load, engine, path, threads, exact, feed).result()
        self.rounds: list[Round] = []

    def take_turn(self) -> None:
        if self.load_seconds is not None:
            time.sleep(0.1)  # until the last engine's threads have stopped spinning
            self.rounds.append(self._process.submit(_round).result())

    def close(self) -> None:
        self._process.shutdown()

    @property
    def seconds(self) -> float:
        return statistics.median(turn.seconds for turn in self.rounds)
