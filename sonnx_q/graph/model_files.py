"""Write a model of any size. Weights that protobuf cannot hold go to a second file."""

import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from sonnx_q.errors import InputError
from sonnx_q.graph.edit import graphs_of
from sonnx_q.graph.files import check_destination, draft_beside, replacing, writing
from sonnx_q.graph.nodes import all_nodes
from sonnx_q.graph.protos import stored_tensors
from sonnx_q.graph.save import to_proto
from sonnx_q.graph.source import ModelOrPath, Source
from sonnx_q.graph.weights import bytes_of, detached

_MOST_INLINE_BYTES = 2**31 - 2**27  # protobuf's limit, less room for the graph
_SMALLEST_EXTERNAL = 1024
_ALIGNMENT = 4096
_UNNAMED = "\0"  # the location of moved weights, until their file has its name
_HOLD_TENSORS = ("graph", "functions", "initializer", "node", "attribute", "g", "t")


def save(model: ModelOrPath, path: str | os.PathLike[str]) -> list[Path]:
    """Write `model`, or a copy of its files, to `path`: whole or not at all.

    Returns:
        The files written. Above 2 GB, the weights go to a second one, `<path>.<digest>.data`.

    Raises:
        InputError: If the file cannot be written, or a ModelProto's external data was not loaded.

    Example:
        >>> sonnx_q.save(onnx.load("model.onnx"), "copy.onnx")
        [PosixPath('copy.onnx')]
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path is a {type(path).__name__}; expected the name of a file to write")
    check_destination(Path(path), ".onnx", [])
    return save_model(model if isinstance(model, onnx.ModelProto) else Source(model).model(), Path(path))


def save_model(model: ir.Model | onnx.ModelProto, path: Path) -> list[Path]:
    """Large weights are read one at a time. An `ir.Model` is finished as by `to_proto`."""
    if sum(map(_movable_bytes, _tensors(model))) <= _MOST_INLINE_BYTES:
        _write(to_proto(model) if isinstance(model, ir.Model) else model, path)
        return [path]
    draft = draft_beside(path)
    try:
        with writing(path), draft.open("xb") as file:
            data = _DataFile(file)
            outline = _outline(model, data)
            file.flush()
            os.fsync(file.fileno())
        # Two files cannot be replaced at once. Named by its content, this one is never an earlier model's.
        weights = path.with_name(f"{path.name}.{data.digest.hexdigest()[:12]}.data")
        for tensor in _stored(outline):
            for entry in tensor.external_data:
                entry.value = weights.name if entry.value == _UNNAMED else entry.value
        is_new, earlier = not weights.exists(), _identity(path)
        try:
            with writing(path):
                draft.replace(weights)
            _write(outline, path)
        finally:
            if is_new and _identity(path) == earlier:
                weights.unlink(missing_ok=True)
    finally:
        draft.unlink(missing_ok=True)
    return [path, weights]


def _write(proto: onnx.ModelProto, path: Path) -> None:
    with replacing(path) as file:
        file.write(proto.SerializeToString())


def _identity(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None


def _stored(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for body in (proto.graph, *proto.functions):
        yield from stored_tensors(body)


def _tensors(model: ir.Model | onnx.ModelProto) -> Iterator[ir.TensorProtocol]:
    if isinstance(model, ir.Model):
        values = (x for graph in graphs_of(model.graph) for x in graph.initializers.values())
        yield from (x.const_value for x in values if x.const_value is not None)
        yield from (attribute.value for _, attribute in _tensor_attributes(model))
        return
    for tensor in _stored(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise InputError(
                f"tensor {tensor.name!r} has external data that was not loaded; give the model's path instead"
            )
        yield ir.serde.TensorProtoTensor(tensor)


def _tensor_attributes(model: ir.Model) -> list[tuple[ir.Node, ir.Attr]]:
    attributes = ((node, each) for node in all_nodes(model) for each in node.attributes.values())
    return [(node, x) for node, x in attributes if x.type == ir.AttributeType.TENSOR and not x.is_ref()]


def _movable_bytes(tensor: ir.TensorProtocol) -> int:
    """0 for what stays in the model's file: text, and whatever shape inference may want to read."""
    if tensor.dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        return 0
    size = math.ceil(tensor.size * tensor.dtype.itemsize)
    may_be_a_shape = tensor.dtype == ir.DataType.INT64 and len(tensor.shape) == 1 and tensor.size <= 4096
    return 0 if size < _SMALLEST_EXTERNAL or may_be_a_shape else size


class _DataFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.digest = file, hashlib.sha256()

    def add(self, tensor: ir.TensorProtocol) -> ir.ExternalTensor:
        data = bytes_of(tensor).data
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset, length = self._file.tell(), self._file.write(data)
        self.digest.update(b"%d:" % length)
        self.digest.update(data)
        shape = ir.Shape(tensor.shape.numpy())
        return ir.ExternalTensor(_UNNAMED, offset, length, tensor.dtype, shape=shape, name=tensor.name or "")


def _outline(model: ir.Model | onnx.ModelProto, data: _DataFile) -> onnx.ModelProto:
    """A copy whose large tensors have moved to `data`."""
    if isinstance(model, onnx.ModelProto):
        _copy(model, outline := onnx.ModelProto(), data)
        return outline
    model = model.clone()
    for graph in graphs_of(model.graph):
        for value in graph.initializers.values():
            if value.const_value is not None and _movable_bytes(value.const_value):
                value.const_value = data.add(value.const_value)
    for node, attribute in _tensor_attributes(model):
        if _movable_bytes(attribute.value):
            node.attributes.add(ir.AttrTensor(attribute.name, data.add(attribute.value)))
    return to_proto(model)


def _copy(message: Any, into: Any, data: _DataFile) -> None:
    if isinstance(message, onnx.TensorProto):
        if _movable_bytes(tensor := ir.serde.TensorProtoTensor(message)):
            ir.serde.serialize_tensor_into(into, data.add(detached(tensor)))
        else:
            into.CopyFrom(message)
        return
    into.SetInParent()
    for field, value in message.ListFields():
        if field.message_type is None or field.name not in _HOLD_TENSORS:
            into.MergeFrom(type(message)(**{field.name: value}))
        elif isinstance(value, Message):
            _copy(value, getattr(into, field.name), data)
        else:
            for each in value:
                _copy(each, getattr(into, field.name).add(), data)
