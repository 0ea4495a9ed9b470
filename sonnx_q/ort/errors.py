"""ONNX Runtime's errors. Each is a `SonnxError`, and the real package's too where that is imported."""

import importlib
import sys
from functools import cache
from typing import Any

from sonnx_q.errors import InputError, InvalidModelError, SonnxError, UnsupportedError

HOME = "onnxruntime.capi.onnxruntime_pybind11_state"
"""The module in which programs look for them."""


class Fail(SonnxError):
    """A node failed, or the run was told to stop."""


class InvalidArgument(InputError):
    """An input, a name or an option is not what the model takes."""


class NoSuchFile(InvalidModelError):
    """There is no model at the path."""


class InvalidProtobuf(InvalidModelError):
    """The file is not a model."""


class InvalidGraph(InvalidModelError):
    """The model breaks the rules of ONNX."""


class NotImplemented(UnsupportedError):
    """The model or an option needs what sonnx_q lacks."""


class RuntimeException(SonnxError):
    """A node failed."""


class BindingError(InputError, RuntimeError):
    """ONNX Runtime raises Python's RuntimeError for devices and bindings."""


# Never raised here, but programs import them.
NoModel, EngineError, ModelLoaded, EPFail, ModelLoadCanceled, ModelRequiresCompilation, NotFound = (
    type(name, (SonnxError,), {})
    for name in (
        "NoModel",
        "EngineError",
        "ModelLoaded",
        "EPFail",
        "ModelLoadCanceled",
        "ModelRequiresCompilation",
        "NotFound",
    )
)

_CODES = {
    Fail: "1 : FAIL",
    InvalidArgument: "2 : INVALID_ARGUMENT",
    NoSuchFile: "3 : NO_SUCHFILE",
    InvalidProtobuf: "7 : INVALID_PROTOBUF",
    NotImplemented: "9 : NOT_IMPLEMENTED",
    InvalidGraph: "10 : INVALID_GRAPH",
}


def error(message: object, *kinds: type[SonnxError]) -> SonnxError:
    """An instance of each of `kinds`, since ONNX Runtime raises one or another from case to case."""
    return _made(f"[ONNXRuntimeError] : {_CODES[kinds[0]]} : {message}", kinds)


def _made(text: str, kinds: tuple[type[SonnxError], ...]) -> SonnxError:
    home = importlib.import_module(HOME) if "onnxruntime.capi" in sys.modules else None
    theirs = [getattr(home, kind.__name__, kind) for kind in kinds]
    bases: Any = kinds, tuple(dict.fromkeys([*kinds, *theirs]))
    return _joined(*bases)(text)


@cache
def _joined(kinds: tuple[type[SonnxError], ...], bases: tuple[type, ...]) -> type[SonnxError]:
    def pickled(self: Exception) -> tuple[object, ...]:
        return _made, (str(self), kinds)

    return type(kinds[0].__name__, bases, {"__module__": __name__, "__reduce__": pickled})
