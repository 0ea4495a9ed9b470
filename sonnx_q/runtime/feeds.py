"""Check what a caller feeds to a model against what the model declares."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array, DType, numpy_type


class Port:
    """One declared input."""

    def __init__(self, value: ir.Value) -> None:
        self.name, self.type = str(value.name), value.type
        self.has_default = value.const_value is not None
        is_tensor = isinstance(value.type, ir.TensorType)
        self.dtype = numpy_type(value.dtype) if is_tensor and value.dtype else None
        self.shape = value.shape if is_tensor else None
        self._rank = None if self.shape is None else len(self.shape)
        self._fixed = [(axis, n) for axis, n in enumerate(self.shape or ()) if isinstance(n, int) and n >= 0]
        self.last_shape: tuple[int, ...] | None = None
        """One that is known to fit."""

    def size(self, axis: int) -> int | None:
        """None where it is open."""
        return dict(self._fixed).get(axis % self._rank) if self._rank else None

    def accept(self, given: Any) -> Any:
        is_array = (
            type(given) is np.ndarray and not given.dtype.hasobject
        )  # objects may be bytes, or anything
        if not is_array or self.dtype is None or given.dtype != self.dtype:
            given = self._converted(given, self.type)
        if self._rank is not None:
            shape = given.shape
            if len(shape) != self._rank:
                raise self._misshapen(shape)
            for axis, size in self._fixed:
                if shape[axis] != size:
                    raise self._misshapen(shape)
            self.last_shape = shape
        return given

    def _misshapen(self, shape: tuple[int, ...]) -> InputError:
        return InputError(f"input {self.name!r} has shape {list(shape)}; expected {self.shape}")

    def _converted(self, given: Any, kind: ir.TypeProtocol | None) -> Any:
        if isinstance(kind, ir.OptionalType):
            return None if given is None else self._converted(given, kind.elem_type)
        if isinstance(kind, ir.SequenceType):
            if not isinstance(given, list | tuple):
                raise InputError(
                    f"input {self.name!r} is a sequence; expected a list, not {type(given).__name__}"
                )
            return [self._converted(item, kind.elem_type) for item in given]
        if kind is None and isinstance(given, Mapping):
            return given
        if given is None:
            raise InputError(f"input {self.name!r} is None; expected an array")
        try:
            array = np.asarray(given)
        except ValueError as error:
            raise InputError(f"input {self.name!r} is not an array: {error}") from error
        if kind is None or not kind.dtype:
            return array.astype(object) if array.dtype.kind == "U" else array
        return self._retyped(array, numpy_type(kind.dtype), literal=not hasattr(given, "dtype"))

    def _retyped(self, array: Array, dtype: DType, literal: bool) -> Array:
        if dtype.kind == "O":
            try:
                texts = [x.decode() if isinstance(x, bytes) else x for x in array.reshape(-1).tolist()]
            except UnicodeDecodeError as error:
                raise InputError(f"input {self.name!r} holds bytes that are not UTF-8") from error
            if all(isinstance(x, str) for x in texts):
                return np.array(texts, object).reshape(array.shape)
        elif array.dtype == dtype:
            return array
        elif array.dtype.kind not in "OUSMm" and (array.dtype.kind != "c" or dtype.kind == "c"):
            converted = _unchanged_as(array, dtype, literal)
            if converted is not None:
                return converted
        expected = "strings" if dtype.kind == "O" else dtype
        raise InputError(
            f"input {self.name!r} is {array.dtype}, with values that {expected} cannot hold exactly"
        )


def _unchanged_as(array: Array, dtype: DType, literal: bool) -> Array | None:
    """`array` as `dtype` if no value changes. Python's floats have no set width, so they may round."""
    exact = np.clongdouble if dtype.kind == "c" else np.longdouble
    with np.errstate(all="ignore"):
        wide = array.astype(exact) if array.dtype.isbuiltin == 1 else array.astype(np.float64).astype(exact)
        converted = wide.astype(dtype) if dtype.isbuiltin == 1 else wide.astype(np.float64).astype(dtype)
        back = converted if dtype.isbuiltin == 1 else converted.astype(np.float64)
    if literal and array.dtype.kind == "f" and ir.DataType.from_numpy(dtype).is_floating_point():
        return converted if np.array_equal(np.isfinite(wide), np.isfinite(back)) else None
    return converted if np.array_equal(wide, back.astype(exact), equal_nan=True) else None


def by_name(inputs: Any, ports: Mapping[str, Port], required: Sequence[str]) -> Mapping[str, Any]:
    """A caller's list, dict or single array as a dict that has every required input and no unknown one."""
    if not isinstance(inputs, Mapping):
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        names = list(ports) if len(given) == len(ports) else required
        if len(given) != len(names):
            raise InputError(f"got {len(given)} inputs; expected {len(required)}: {', '.join(required)}")
        return dict(zip(names, given, strict=True))
    if unknown := inputs.keys() - ports.keys():
        raise InputError(f"the model has no input {_listed(unknown)}; expected {', '.join(required)}")
    if missing := [name for name in required if name not in inputs]:
        raise InputError(f"input {_listed(missing)} is missing")
    return inputs


def _listed(names: Any) -> str:
    return ", ".join(sorted(map(repr, names)))
