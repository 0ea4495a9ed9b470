"""The part of ONNX Runtime's Python API that packages use, on sonnx_q's runtime. See docs/onnxruntime.md.

Its errors, such as `InvalidArgument`, are in `sonnx_q.ort.errors`. Each is a `SonnxError`.

Example:
    >>> [y] = ort.InferenceSession("model.onnx").run(None, {"x": x})
"""

from sonnx_q.ort.binding import IOBinding
from sonnx_q.ort.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from sonnx_q.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from sonnx_q.ort.session import InferenceSession, ModelMetadata, NodeArg
from sonnx_q.ort.stand_in import install
from sonnx_q.ort.values import OrtValue

__version__ = get_version_string()
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
