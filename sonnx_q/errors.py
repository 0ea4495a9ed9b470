"""The errors that sonnx_q raises on purpose."""

__all__ = ["InputError", "InvalidModelError", "SonnxError", "UnsupportedError"]


class SonnxError(Exception):
    """Base of every error that sonnx_q raises on purpose."""


class InvalidModelError(SonnxError, ValueError):
    """The file or graph breaks the rules of ONNX."""


class UnsupportedError(SonnxError, NotImplementedError):
    """The request is valid, but sonnx_q does not implement it."""


class InputError(SonnxError, ValueError):
    """An argument or a run-time value is not what was expected."""
