"""Where a model comes from: a file, its bytes, or a caller's proto."""

import codecs
import copy
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from sonnx_q.errors import InputError, InvalidModelError, SonnxError
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.edit import graphs_of
from sonnx_q.graph.nodes import describe, tensor_of
from sonnx_q.graph.protos import DENOTATIONS, readable, stored_tensors
from sonnx_q.graph.repair import repair
from sonnx_q.graph.weights import WeightFile, byte_count, detached
from sonnx_q.graph.wire import split_weights

ModelOrPath: TypeAlias = onnx.ModelProto | bytes | str | os.PathLike[str]

_MOST_HELD_OPEN = 64  # some models have a file for each tensor, and a process has few descriptors
_LFS_POINTER = b"version https://git-lfs"
_TEXT_ERRORS = (
    ValueError,
    RuntimeError,
    onnx.parser.ParseError,
    json_format.ParseError,
    text_format.ParseError,
)


class _Except:
    """Reads as a proto with some fields replaced. A copy would copy the weights."""

    def __init__(self, proto: Any, **fields: Any) -> None:
        vars(self).update(fields, _proto=proto)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._proto, name)


class Source:
    """Hands out fresh, repaired copies of one model's graph. They share its weights. Cheap to pickle.

    Nothing that is done to a copy changes the caller's proto.
    """

    _replaced: Mapping[str, Array] = {}

    def __init__(self, model: ModelOrPath, folder: Path | None = None) -> None:
        """`folder` holds the external data of a model that is not given by its path."""
        self._file: WeightFile | None = None
        self._folder = folder and folder.resolve()
        self._spans: dict[int, tuple[int, int]] = {}
        self._external: dict[str, WeightFile] = {}
        self.label = os.fspath(model) if isinstance(model, str | os.PathLike) else "the model"
        try:
            if isinstance(model, onnx.ModelProto):
                proto = model
            elif isinstance(model, bytes | bytearray | memoryview):
                proto = onnx.ModelProto.FromString(bytes(model))
            elif isinstance(model, str | os.PathLike):
                proto = self._read(Path(model))
            else:
                raise InputError(
                    f"expected an onnx.ModelProto, its bytes or a path, not {type(model).__name__}"
                )
        except SonnxError:
            raise
        except OSError as error:
            raise InvalidModelError(f"cannot read {self.label}: {error.strerror}") from error
        except (ValueError, DecodeError) as error:
            raise InvalidModelError(f"{self.label} is truncated, or is not an ONNX model: {error}") from error
        if not proto.HasField("graph"):
            raise InvalidModelError(f"{self.label} holds no graph")
        self._proto = readable(proto)

    def _read(self, path: Path) -> onnx.ModelProto:
        self._file, self._folder = WeightFile(path, hold_open=True), path.parent.resolve()
        if not path.is_file() or not (size := self._file.signature[0]):
            raise InvalidModelError(f"{path} is {'empty' if path.is_file() else 'not a file'}")
        form = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
        with self._file.opened() as file:
            if (start := file.read(len(_LFS_POINTER))) == _LFS_POINTER:
                raise InvalidModelError(f"{path} is a Git LFS pointer, not a model; run `git lfs pull`")
            if form not in (None, "protobuf"):
                return _from_text(start + file.read(), str(form), path)
            structure, self._spans = split_weights(file, size)
        return onnx.ModelProto.FromString(structure)

    def replacing(self, arrays: Mapping[str, Array]) -> "Source":
        """The same model with these values in its initializers of these names, types and shapes."""
        changed = copy.copy(self)
        changed._replaced = {**self._replaced, **arrays}
        return changed

    @property
    def outline(self) -> onnx.ModelProto:
        """For what the model declares. It may lack its weights, and must not be changed."""
        return self._proto

    def model(self, inner_types: bool = True) -> ir.Model:
        """Reading the declared types of inner values is slow, and `normalize` needs none of them."""
        bare: Any = _Except(self._proto, graph=_Except(self._proto.graph, value_info=()))
        try:
            model = ir.serde.deserialize_model(self._proto if inner_types else bare)
            self._keep_input_types(model.graph)
            self._replace_weights(model.graph)
            self._attach_weights(model)
        except SonnxError:
            raise
        except (ir.serde.SerdeError, ValueError, LookupError, TypeError) as error:
            cause: BaseException = error
            while cause.__cause__ is not None:  # the outer messages print whole protos
                cause = cause.__cause__
            raise InvalidModelError(f"{self.label} is not a valid ONNX model: {cause}") from cause
        ports = (*self._proto.graph.input, *self._proto.graph.output)
        model.graph.meta[DENOTATIONS] = {x.name: x.type.denotation for x in ports if x.type.denotation}
        repair(model)
        return model

    def external_locations(self) -> set[str]:
        """The files that the model names for its weights, whether or not they are there."""
        tensors = stored_tensors(self._proto.graph)
        return {
            entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"
        }

    def _keep_input_types(self, graph: ir.Graph) -> None:
        """Where an input is also an output, onnx-ir keeps the output's declaration."""
        for declared, value in zip(self._proto.graph.input, graph.inputs, strict=True):
            if value.is_graph_output():
                ir.serde.deserialize_value_info_proto(declared, value)

    def _replace_weights(self, graph: ir.Graph) -> None:
        for name, array in self._replaced.items():
            if not (values := [x.initializers[name] for x in graphs_of(graph) if name in x.initializers]):
                raise InputError(f"{self.label} has no initializer {name!r}")
            for value in values:
                old, value.const_value = value.const_value, (new := tensor_of(array, name))
                if old is not None and (old.dtype, old.shape) != (new.dtype, new.shape):
                    was, given = (f"{x.dtype.name} {x.shape}" for x in (old, new))
                    raise InputError(f"initializer {name!r} is {was}, not {given}")

    def _attach_weights(self, model: ir.Model) -> None:
        stored = self._proto.graph.initializer
        last = {tensor.name: position for position, tensor in enumerate(stored)}
        for position, span in self._spans.items():
            value = model.graph.initializers.get(stored[position].name)
            if not value or value.name in self._replaced or last[value.name] != position:
                continue
            if self._file and value.const_value is not None:
                value.const_value = self._file.tensor(value.const_value, *span)
        graphs = [model.graph, *(function.graph for function in model.functions.values())]
        for graph in graphs:
            for value in graph.initializers.values():
                if value.const_value is not None:
                    value.const_value = self._own(value.const_value)
            for node in graph:
                for name, attribute in list(node.attributes.data.items()):
                    if attribute.is_ref() and model.functions:
                        continue
                    if attribute.value is None:
                        raise InvalidModelError(
                            f"attribute {name!r} of {describe(node)} has no type or no value"
                        )
                    if attribute.type == ir.AttributeType.GRAPH:
                        graphs.append(attribute.value)
                    elif attribute.type == ir.AttributeType.TENSOR:
                        node.attributes[name] = ir.AttrTensor(name, self._own(attribute.value))

    def _own(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.serde.TensorProtoTensor):
            return detached(tensor)
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        location = os.fspath(tensor.location)
        if location not in self._external:
            self._external[location] = self._external_file(location, tensor.name)
        length = byte_count(tensor) if tensor.length is None else tensor.length
        return self._external[location].tensor(tensor, tensor.offset or 0, length)

    def _external_file(self, location: str, name: str | None) -> WeightFile:
        what = f"tensor {name!r} has its external data in {location!r}"
        if self._folder is None:
            raise InvalidModelError(f"{what}, but this model has no folder; give the model's path instead")
        home = self._file.path.parent if self._file else self._folder
        path = Path(os.path.normpath(self._folder / location))
        if not path.is_relative_to(self._folder) or not _stays_with(path, self._folder, home):
            raise InvalidModelError(f"{what}, which is outside the model's folder")
        try:
            if not path.is_file():
                raise InvalidModelError(f"{what}, but there is no file {path}")
            with path.open("rb") as file:
                if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise InvalidModelError(f"{what}, which is a Git LFS pointer; run `git lfs pull`")
            return WeightFile(path, hold_open=len(self._external) < _MOST_HELD_OPEN)
        except OSError as error:
            raise InvalidModelError(f"{what}, which cannot be read: {error.strerror}") from error


def _from_text(data: bytes, form: str, path: Path) -> onnx.ModelProto:
    """The suffix names the form, as for `onnx.save`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # ONNX calls its own syntax experimental
            return onnx.load_model_from_string(data.removeprefix(codecs.BOM_UTF8), form)
    except _TEXT_ERRORS as error:
        cause = " ".join(str(error).split())[:300]
        raise InvalidModelError(f"{path} is not a model in ONNX's {form} format: {cause}") from error


def _stays_with(data: Path, folder: Path, home: Path) -> bool:
    """Whether the links of a path in `folder` lead no further than a store of files such as a hub's cache:

    REPOSITORY/snapshots/REVISION/NAME -> REPOSITORY/blobs/ETAG, which may lead on to blobs/XX/HASH.
    `home` holds the model's real file.
    """
    real = Path(os.path.realpath(data))
    if real.is_relative_to(folder) or real.is_relative_to(home):
        return True
    repository = next((each.parent for each in folder.parents if each.name == "snapshots"), None)
    if repository is None or not repository.name.startswith("models--"):
        return False
    shared_blob = repository.parent / "blobs" / real.name[:2] / real.name
    return real in (repository / "blobs" / real.name, shared_blob)
