"""The records of ModelOpt's precision converter, and the rounding of constants."""

import logging
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT16, Array, numpy_type
from sonnx_q.graph.nodes import tensor_of
from sonnx_q.graph.weights import array_of

log = logging.getLogger("sonnx_q.autocast")

FLOAT = ir.DataType.FLOAT
LARGEST_FLOAT16, SMALLEST_FLOAT16 = 65504.0, 2.0**-24


class PrecisionTypes(NamedTuple):
    """One float type under each of its names: `onnx_type`, `numpy_type`, `str_short` and `str_full`.

    Example:
        >>> half = precisionconverter.PrecisionTypes(onnx.TensorProto.FLOAT16, np.float16, "fp16", "float16")
    """

    onnx_type: int
    numpy_type: Any
    str_short: str
    str_full: str


PRECISION_MAP = {
    "fp32": PrecisionTypes(onnx.TensorProto.FLOAT, np.float32, "fp32", "float32"),
    "fp16": PrecisionTypes(onnx.TensorProto.FLOAT16, np.float16, "fp16", "float16"),
    "bf16": PrecisionTypes(onnx.TensorProto.BFLOAT16, None, "bf16", "bfloat16"),
}


@dataclass
class InputIndexTracker:
    """One input of a `node`. `node_index` is its position among the node's inputs.

    Example:
        >>> weight = precisionconverter.InputIndexTracker(onnx.load("model.onnx").graph.node[0], 1)
    """

    node: onnx.NodeProto | ir.Node
    node_index: int


@dataclass
class InitializerConsumerTracker:
    """The inputs that read one tensor, as `low_precision_nodes` and `high_precision_nodes`.

    Example:
        >>> weight = precisionconverter.InputIndexTracker(onnx.load("model.onnx").graph.node[0], 1)
        >>> readers = precisionconverter.InitializerConsumerTracker(low_precision_nodes=[weight])
    """

    low_precision_nodes: list[InputIndexTracker] = field(default_factory=list)
    high_precision_nodes: list[InputIndexTracker] = field(default_factory=list)


def low_type(name: str) -> ir.DataType:
    if name not in ("fp16", "bf16"):
        raise InputError(f"low_precision_type is {name!r}; expected 'fp16' or 'bf16'")
    return ir.DataType(PRECISION_MAP[name].onnx_type)


def short_name(dtype: ir.DataType) -> str:
    return next(row.str_short for row in PRECISION_MAP.values() if row.onnx_type == dtype)


def is_float32(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == FLOAT


def absmax_of(values: Array) -> float:
    """The largest magnitude, leaving out NaN."""
    return float(max(np.fmax.reduce(values, None, initial=0), -np.fmin.reduce(values, None, initial=0)))


class Narrower:
    """Rounds constants to nearest. In float16, no finite value becomes infinite, and only 0 becomes 0."""

    def __init__(self, low: ir.DataType) -> None:
        self.low = low
        self._clamped: dict[float, list[str]] = {LARGEST_FLOAT16: [], SMALLEST_FLOAT16: []}

    def __call__(self, tensor: ir.TensorProtocol, name: str | None) -> ir.TensorProtocol:
        values = array_of(tensor)
        with np.errstate(all="ignore"):
            result = values.astype(numpy_type(self.low))
        if result.dtype == FLOAT16:
            magnitudes = result.view(np.uint16) & 0x7FFF  # NumPy compares integers far faster than halves
            for lost, bound in ((0x7C00, LARGEST_FLOAT16), (0, SMALLEST_FLOAT16)):
                at = np.flatnonzero(magnitudes == lost)
                was = values.flat[at]
                if (at := at[np.isfinite(was) & (was != 0)]).size:
                    result.flat[at] = np.copysign(bound, values.flat[at])
                    self._clamped[bound].append(repr(name))
        return tensor_of(result)

    def warn(self) -> None:
        for bound, names in self._clamped.items():
            if names:
                more = f" and {len(names) - 1} more constants" if names[1:] else ""
                log.warning("values that float16 cannot hold became ±%g in %s%s", bound, names[0], more)
