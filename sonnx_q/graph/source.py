"""Where a model comes from: a file or a caller's proto."""

import mmap
import os
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.graph.repair import repair
from sonnx_q.graph.weights import WeightFile
from sonnx_q.graph.wire import split_weights

ModelOrPath: TypeAlias = onnx.ModelProto | str | os.PathLike[str]


class Source:
    """Hands out fresh, repaired copies of one model's graph. They share its weights. Cheap to pickle."""

    def __init__(self, model: ModelOrPath) -> None:
        self._file: WeightFile | None = None
        self._spans: dict[int, tuple[int, int]] = {}
        if isinstance(model, onnx.ModelProto):
            self.label, self._proto = "the model", model
        elif isinstance(model, str | os.PathLike):
            self.label = os.fspath(model)
            self._read(Path(model))
        else:
            raise InputError(f"expected an onnx.ModelProto or a path, not {type(model).__name__}")
        if not self._proto.HasField("graph"):
            raise InvalidModelError(f"{self.label} holds no graph")

    def _read(self, path: Path) -> None:
        try:
            self._file = WeightFile.at(path)
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                structure, self._spans = split_weights(data)
            self._proto = onnx.ModelProto.FromString(structure)
        except OSError as error:
            raise InvalidModelError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, DecodeError) as error:
            raise InvalidModelError(f"{path} is not a whole ONNX model: {error}") from error

    def model(self) -> ir.Model:
        try:
            model = ir.serde.deserialize_model(self._proto)
        except ir.serde.SerdeError as error:
            raise InvalidModelError(f"{self.label} is not a valid ONNX model: {error}") from error
        for position, span in self._spans.items():
            value = model.graph.initializers[self._proto.graph.initializer[position].name]
            assert self._file is not None
            assert value.const_value is not None
            value.const_value = self._file.tensor(value.const_value, *span)
        repair(model)
        return model
