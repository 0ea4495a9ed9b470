"""The errors that sonnx_q raises on purpose."""

__all__ = ["InputError", "InvalidModelError", "SonnxError", "UnsupportedError"]


class SonnxError(Exception):
    """Base of every error that sonnx_q raises on purpose. Its message names the file, node or argument.

    Example:
        >>> try:
        ...     sonnx_q.prepare("model.onnx").run({"y": x})
        ... except sonnx_q.SonnxError as error:
        ...     print(type(error).__name__)
        InputError
    """


class InvalidModelError(SonnxError, ValueError):
    """The file cannot be read, or its graph breaks the rules of ONNX.

    Example:
        >>> sonnx_q.prepare("lm/tokenizer.json")
        Traceback (most recent call last):
        sonnx_q.errors.InvalidModelError: ...
    """


class UnsupportedError(SonnxError, NotImplementedError):
    """The request is valid, but sonnx_q does not implement it.

    Example:
        >>> sonnx_q.prepare("model.onnx", device="CUDA")
        Traceback (most recent call last):
        sonnx_q.errors.UnsupportedError: device 'CUDA' is not supported; expected 'CPU'
    """


class InputError(SonnxError, ValueError):
    """An argument or a run-time value is not what was expected.

    Example:
        >>> sonnx_q.prepare("model.onnx", threads=0)
        Traceback (most recent call last):
        sonnx_q.errors.InputError: threads is 0; expected a positive integer or None
    """
