"""Other runtimes, where they are installed. Only `quantize --target` and `bench --against` load them."""

import importlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sonnx_q.report.findings import OutputFinding
from sonnx_q.report.outputs import Outputs

Feed: TypeAlias = Mapping[str, Any]
Run: TypeAlias = Callable[[Feed], Sequence[Any]]


def _onnxruntime(runtime: Any, path: Path, threads: int) -> Run:
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return partial(runtime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None)


def _openvino(runtime: Any, path: Path, threads: int) -> Run:
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = runtime.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda feed: request.infer(dict(feed), share_inputs=True).to_tuple()


LOADERS = {"onnxruntime": _onnxruntime, "openvino": _openvino}


class Peer(NamedTuple):
    label: str
    """With its version."""
    load: Callable[[Path, int], Run]
    """Of a model and a number of threads. It and its result raise whatever the runtime does."""


def find_peer(name: str) -> Peer | None:
    """None if it is not installed."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        runtime = importlib.import_module(name)
    except ImportError:
        return None
    return Peer(f"{name} {runtime.__version__.partition('-')[0]}", partial(LOADERS[name], runtime))


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def apart(
    names: Sequence[str], feed: Feed, expected: Sequence[Any] | None, found: Sequence[Any] | None
) -> OutputFinding:
    """At the worst output that counts."""
    if expected is None or found is None or len(found) != len(expected):
        return OutputFinding(np.inf, np.inf)
    outputs = Outputs(list(names), list(feed))
    for name, a, b in zip(names, expected, found, strict=True):
        outputs.add(feed, name, a, b)
    findings = outputs.findings()
    return max((findings[name] for name in outputs.judged()), key=lambda y: y.error)
