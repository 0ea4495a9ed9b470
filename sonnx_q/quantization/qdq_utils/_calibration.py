"""TensorRT calibration caches, and putting their scales into a graph."""

import codecs
import math
import os
import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import is_float, numpy_type

_SUFFIX = "_scale"
_ENTRY = re.compile(r"(.+):\s*([0-9a-fA-F]{8}|0)")  # TensorRT does not pad a scale of zero
_HEADER = re.compile(r"TRT-[\w.-]+")


def read_calibration_cache(path: str | os.PathLike[str]) -> dict[str, float]:
    """The scales of TensorRT's cache at `path`, keyed `<tensor>_scale` for `replace_scale_values`.

    Raises:
        InputError: If the file cannot be read, or a line is no entry.

    Example:
        >>> size = Path("trt.cache").write_text("x: 3f000000")
        >>> qdq_utils.read_calibration_cache("trt.cache")
        {'x_scale': 0.5}
    """
    lines = [(n, line) for n, raw in enumerate(_text_of(path).split("\n"), 1) if (line := raw.strip())]
    if not lines:
        raise InputError(f"{path} is empty; expected a TensorRT calibration cache")
    scales: dict[str, float] = {}
    for number, line in lines[bool(_HEADER.fullmatch(lines[0][1])) :]:
        if not (entry := _ENTRY.fullmatch(line)):
            header = "a header such as 'TRT-8501-EntropyCalibration2', or " if number == lines[0][0] else ""
            raise InputError(
                f"{path}, line {number}: expected {header}'<tensor>: <8 hex digits>', not {line[:80]!r}"
            )
        name, (scale,) = entry[1].rstrip(), struct.unpack(">f", bytes.fromhex(entry[2].zfill(8)))
        if math.isnan(scale):
            raise InputError(f"{path}, line {number}: the scale of {name!r} is NaN")
        if scales.setdefault(name + _SUFFIX, scale) != scale:
            raise InputError(f"{path}, line {number}: {name!r} has another scale on an earlier line")
    return scales


def _text_of(path: str | os.PathLike[str]) -> str:
    try:
        data = Path(path).read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return re.sub("\r\n?", "\n", data.decode("utf-16" if is_wide else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: byte {error.start} is invalid") from error


def write_calibration_cache(
    path: str | os.PathLike[str], scales: Mapping[str, float], header: str = "TRT-8501-EntropyCalibration2"
) -> None:
    """Write `scales`, each keyed `<tensor>_scale`, to a cache at `path` whose first line is `header`.

    Raises:
        InputError: If a key has another form, a scale is negative or not finite, or writing fails.

    Example:
        >>> qdq_utils.write_calibration_cache("trt.cache", {"x_scale": 0.5})
        >>> print(Path("trt.cache").read_text().strip())
        TRT-8501-EntropyCalibration2
        x: 3f000000
    """
    if not _HEADER.fullmatch(header):
        raise InputError(f"header is {header!r}; expected one such as 'TRT-8501-EntropyCalibration2'")
    lines = [header]
    for key, scale in scales.items():
        name = key.removesuffix(_SUFFIX)
        if name == key or not name or name != name.strip() or re.search("[\r\n]", name):
            raise InputError(f"key {key!r} is not '<tensor>{_SUFFIX}' with a name that fits on a line")
        if not 0 <= scale <= float(np.finfo(np.float32).max):
            raise InputError(f"{key!r} is {scale}; expected a finite float32 that is not negative")
        lines.append(f"{name}: {struct.pack('>f', scale).hex()}")
    try:
        Path(path).write_bytes("".join(f"{line}\n" for line in lines).encode())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def replace_scale_values(graph: onnx.GraphProto, act_scales_dict: Mapping[str, float]) -> None:
    """In place: set each scale of a QuantizeLinear in `graph` that `act_scales_dict` names.

    Subgraphs count too. A scale keeps its type and shape, and entries that match nothing are ignored.

    Raises:
        InputError: If an activation has no entry, or a scale is not positive and finite.

    Example:
        >>> graph = sonnx_q.quantize("model.onnx", "int8", feeds).graph
        >>> names = [node.input[1] for node in graph.node if node.op_type == "QuantizeLinear"]
        >>> qdq_utils.replace_scale_values(graph, dict.fromkeys(names, 0.05))
    """
    if not isinstance(graph, onnx.GraphProto):
        raise InputError(f"expected an onnx.GraphProto, such as model.graph, not {type(graph).__name__}")
    for tensor, replacement in list(_replacements(graph, act_scales_dict, {})):
        tensor.CopyFrom(replacement)


def _replacements(
    graph: onnx.GraphProto, scales: Mapping[str, float], outer: Mapping[str, onnx.TensorProto]
) -> Iterator[tuple[onnx.TensorProto, onnx.TensorProto]]:
    constants = {**outer, **{tensor.name: tensor for tensor in graph.initializer}}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _replacements(attribute.g, scales, constants)
        if node.op_type != "QuantizeLinear" or len(node.input) < 2:
            continue
        data, scale = node.input[:2]
        if scale in scales:
            if scale not in constants:
                raise InputError(f"scale {scale!r} is neither an initializer nor a Constant tensor")
            yield constants[scale], _filled(constants[scale], scale, scales[scale])
        elif data not in constants:
            raise InputError(f"act_scales_dict has no {scale!r}, the scale of activation {data!r}")


def _filled(like: onnx.TensorProto, name: str, scale: float) -> onnx.TensorProto:
    dtype = numpy_type(like.data_type)
    try:
        with np.errstate(all="ignore"):
            values = np.full(tuple(like.dims), scale, np.float64).astype(dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name!r} is {scale!r}; expected a number") from error
    if not (is_float(dtype) and np.isfinite(values).all() and (values > 0).all()):
        raise InputError(f"{name!r} is {scale}; expected a scale that is positive and finite as {dtype}")
    return onnx.numpy_helper.from_array(values, like.name)
