"""Tensor, and `apply`, through which all that is done to one is computed and recorded."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from sonnx_q.eager import indexing
from sonnx_q.eager.device import CPU, Device, check_device
from sonnx_q.eager.record import record
from sonnx_q.eager.tape import TapeNode, Variable, no_record
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT16, FLOAT32, Array, DType, is_float, is_integer, onnx_type
from sonnx_q.ops.registry import Operator, find

INT64 = np.dtype(np.int64)
_COMPARISONS = {"Less": "<", "LessOrEqual": "<=", "Greater": ">", "GreaterOrEqual": ">=", "Equal": "=="}
_ARITHMETIC = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "FloorDiv": "//", "Pow": "**", "MatMul": "@"}
_SIGNS = {**_ARITHMETIC, **_COMPARISONS, "NotEqual": "!="}
SINGA_TYPES = (FLOAT32, FLOAT16, np.dtype(np.int32))
"""By SINGA's codes."""


def element_type(dtype: Any) -> DType:
    """The dtype that a SINGA code or anything NumPy understands stands for."""
    if isinstance(dtype, int) and 0 <= dtype < len(SINGA_TYPES):
        return SINGA_TYPES[dtype]
    try:
        found = np.dtype(f"{dtype}32" if isinstance(dtype, str) and dtype in ("float", "int") else dtype)
    except TypeError as error:
        raise InputError(
            f"{dtype!r} is not a type; expected tensor.float32, say, or a NumPy dtype"
        ) from error
    onnx_type(found)
    return found


def array_from(given: Any) -> Array:
    """The values of a Tensor, an array or a literal. Python's floats become float32."""
    if isinstance(given, Tensor):
        return given.data
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise InputError(f"expected a Tensor or an array: {error}") from error
    if array.dtype.kind in "OUS" and not isinstance(given, np.ndarray):
        raise InputError(f"expected a Tensor, an array or numbers, not {type(given).__name__}")
    return array.astype(FLOAT32) if array.dtype == np.float64 and not hasattr(given, "dtype") else array


def _binary(name: str, *, swapped: bool = False) -> Callable[["Tensor", Any], "Tensor"]:
    def method(self: "Tensor", other: Any) -> "Tensor":
        if not isinstance(other, Tensor | np.ndarray | np.generic | int | float | list | tuple):
            return NotImplemented
        return python_operator(name, *((other, self) if swapped else (self, other)))

    formula = f"`other {_SIGNS[name]} self`" if swapped else f"`self {_SIGNS[name]} other`"
    example = f"\n\nExample:\n    >>> mask = m {_SIGNS[name]} 2"
    method.__doc__ = f"{formula}." if name in _ARITHMETIC else f"1.0 where {formula}, else 0.0.{example}"
    return method


def _in_place(name: str) -> Callable[["Tensor", Any], "Tensor"]:
    def method(self: "Tensor", other: Any) -> "Tensor":
        if self.creator is None or self.stores_grad:
            with no_record():
                return self.copy_from(python_operator(name, self, other))
        # Earlier tape nodes hold the old creator, so an intermediate value can simply move on.
        return self._become(python_operator(name, self, other))

    method.__doc__ = f"`self {_SIGNS[name]}= other`. It is recorded unless `self` is a leaf."
    return method


def _by_line(name: str, axis: int) -> Callable[["Tensor", "Tensor"], None]:
    def method(self: "Tensor", v: "Tensor") -> None:
        _in_place(name)(self, line_of(self, v, axis))

    line = "row" if axis else "column"
    method.__doc__ = f"In place, `{line} {_SIGNS[name]}= v` for each {line} of a matrix."
    return method


class Tensor(Variable):
    """An array and the tape node that made it.

    Updates in place give the tensor a new array, so values saved for `backward` and views never change.

    Args:
        shape: Of the zeros that it holds if there is no `data`.
        device: Only the default one.
        dtype: Such as `tensor.float16`, or a NumPy dtype. By default that of `data`, else float32.
        data: Values to copy. Python's floats become float32.
        requires_grad: Whether gradients flow to it. Clear it to freeze a parameter.
        stores_grad: Makes it a parameter.
        creator: The tape node that computed it. A leaf has None.
        name: For checkpoints and exported files.

    Raises:
        InputError: If `shape` is no shape, or `dtype` no type of ONNX's.

    Example:
        >>> t = Tensor(data=[[1.0, 2.0], [3.0, 4.0]])
        >>> (t @ t + 1)[0]
        [ 8. 11.]
        >>> t.data
        array([[1., 2.],
               [3., 4.]], dtype=float32)
    """

    __array_priority__ = 100  # array * tensor is the tensor's to compute

    def __init__(
        self,
        shape: Sequence[int] = (),
        device: Device | None = None,
        dtype: Any = None,
        data: Any = None,
        requires_grad: bool = True,
        stores_grad: bool = False,
        creator: TapeNode | None = None,
        name: str | None = None,
    ) -> None:
        self.to_device(device or CPU)
        if data is not None:
            values = array_from(data)
            self.data = np.array(values, values.dtype if dtype is None else element_type(dtype))
        else:
            kind = FLOAT32 if dtype is None else element_type(dtype)
            try:
                self.data = np.zeros(shape, kind)
            except (TypeError, ValueError) as error:
                raise InputError(f"{shape!r} is not a shape; values are given as data=") from error
        self.requires_grad, self.stores_grad = requires_grad, stores_grad
        self.creator, self.name = creator, name

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes, as plain numbers. For a size that may change in an export, use `autograd.shape`."""
        return self.data.shape

    @property
    def dtype(self) -> Any:
        """SINGA's code for its three types, and the NumPy dtype for the others."""
        return SINGA_TYPES.index(self.data.dtype) if self.data.dtype in SINGA_TYPES else self.data.dtype

    @property
    def device(self) -> Device:
        """Always the CPU."""
        return CPU

    def ndim(self) -> int:
        """The number of axes."""
        return self.data.ndim

    def size(self) -> int:
        """The number of elements."""
        return self.data.size

    def memsize(self) -> int:
        """The bytes that the elements take."""
        return self.data.nbytes

    def is_empty(self) -> bool:
        """Whether it has no axes, as a Tensor that was made without a shape."""
        return not self.shape

    def is_transpose(self) -> bool:
        """Whether its elements lie in another order than row by row."""
        return not self.data.flags.c_contiguous

    def l1(self) -> float:
        """The mean magnitude."""
        return float(np.abs(self.data.astype(np.float64)).mean())

    def l2(self) -> float:
        """The Euclidean norm over the number of elements, as in SINGA."""
        return float(np.linalg.norm(self.data.astype(np.float64).ravel())) / self.size()

    def to_device(self, device: Device) -> None:
        """Only checks that `device` is the CPU."""
        check_device(device)

    def to_host(self) -> None:
        """No effect: every tensor is on the host."""

    def copy_from(self, source: Any) -> Self:
        """Take the values of `source`, a Tensor or an array, keeping this shape and type.

        Raises:
            InputError: If their number differs, or this integer type cannot hold them.
        """
        values = array_from(source)
        if values.size != self.size():
            raise InputError(f"cannot copy shape {values.shape} into a tensor of shape {self.shape}")
        with np.errstate(invalid="ignore"):
            converted = values.astype(self.data.dtype, order="C")
        if is_integer(converted.dtype) and values.dtype != converted.dtype and (converted != values).any():
            raise InputError(f"a tensor of {converted.dtype} cannot hold these {values.dtype} values")
        self.data, self.creator = converted.reshape(self.shape), None
        return self

    copy_from_numpy = copy_data = copy_from

    def reset_like(self, t: "Tensor") -> None:
        """Become zeros of the shape and type of `t`."""
        self.data, self.creator = np.zeros(t.shape, t.data.dtype), None

    def set_value(self, x: float) -> Self:
        """Fill it with `x`."""
        return self.copy_from(np.broadcast_to(x, self.shape))

    def gaussian(self, mean: float, std: float) -> Self:
        """Fill it from the normal distribution of that `mean` and standard deviation `std`."""
        return self.copy_from(CPU.random.standard_normal(self.shape, np.float32) * std + mean)

    def uniform(self, low: float, high: float) -> Self:
        """Fill it with random numbers from `low` to `high`."""
        return self.copy_from(CPU.random.uniform(low, high, self.shape))

    def bernoulli(self, p: float) -> Self:
        """Fill it with zeros and ones, where 1 has the probability `p`."""
        return self.copy_from(np.asarray(CPU.random.random(self.shape)) < p)

    def to_type(self, dtype: Any) -> Self:
        """Convert it to `dtype` in place."""
        return self._become(self.as_type(dtype))

    def _become(self, result: "Tensor") -> Self:
        self.data = result.data
        if self.creator is not None and not self.stores_grad:
            self.creator, self.output_index = result.creator, result.output_index
            self.requires_grad = result.requires_grad
        return self

    def clone(self) -> "Tensor":
        """A new leaf with the same values.

        Example:
            >>> print((m + 1).clone().creator)
            None
        """
        return Tensor(data=self)

    copy = deepcopy = clone

    def contiguous(self) -> "Tensor":
        """The same values, lying row by row in memory.

        Example:
            >>> m.T().contiguous().is_transpose()
            False
        """
        y = call("Identity", self)
        y.data = np.asarray(y.data, order="C")
        return y

    def detach(self) -> "Tensor":
        """The same value, through which no gradient flows. Unlike a clone, it is exported as computed."""
        y = call("Identity", self)
        y.requires_grad = False
        return y

    def as_type(self, dtype: Any) -> "Tensor":
        """The values converted to `dtype`."""
        return call("Cast", self, to=int(onnx_type(element_type(dtype))))

    def reshape(self, shape: Any) -> "Tensor":
        """The values in another `shape`, in which 0 keeps a size and -1 takes what is left.

        Sizes may be Tensors, from `autograd.shape`.

        Example:
            >>> m.reshape([-1])
            [1. 2. 3. 4. 5. 6.]
        """
        return call("Reshape", self, integers(shape))

    def transpose(self, axes: Sequence[int] | None = None) -> "Tensor":
        """The values with their axes in the order `axes`, by default reversed.

        Example:
            >>> m.transpose().shape
            (3, 2)
        """
        order = (
            reversed(range(self.ndim())) if axes is None else (int(a + self.ndim() * (a < 0)) for a in axes)
        )
        return call("Transpose", self, perm=tuple(order))

    def T(self) -> "Tensor":
        """The values with their axes reversed."""
        return self.transpose()

    def repeat(self, repeats: int | Sequence[int], axis: int | None = None) -> "Tensor":
        """As NumPy's: each slice along `axis`, or each element, `repeats` times in a row.

        Example:
            >>> m[0].repeat(2)
            [1. 1. 2. 2. 3. 3.]
        """
        return _repeat(self, repeats, axis)

    add_row, mult_row, div_row = (_by_line(name, 1) for name in ("Add", "Mul", "Div"))
    add_column, mult_column, div_column = (_by_line(name, 0) for name in ("Add", "Mul", "Div"))

    def __getitem__(self, key: Any) -> "Tensor":
        """`self[key]` as in NumPy, by integers, slices, None, `...` and at most one array of indices."""
        return _index(self, key)

    def __iter__(self) -> Any:
        """The slices along the first axis."""
        if not self.shape:
            raise TypeError("a tensor without axes cannot be iterated over")
        return (self[i] for i in range(self.shape[0]))

    def __neg__(self) -> "Tensor":
        """`-self`."""
        return call("Neg", self)

    def __abs__(self) -> "Tensor":
        """The magnitudes."""
        return call("Abs", self)

    __add__, __radd__, __iadd__ = _binary("Add"), _binary("Add", swapped=True), _in_place("Add")
    __sub__, __rsub__, __isub__ = _binary("Sub"), _binary("Sub", swapped=True), _in_place("Sub")
    __mul__, __rmul__, __imul__ = _binary("Mul"), _binary("Mul", swapped=True), _in_place("Mul")
    __truediv__, __rtruediv__, __itruediv__ = _binary("Div"), _binary("Div", swapped=True), _in_place("Div")
    __floordiv__, __rfloordiv__ = _binary("FloorDiv"), _binary("FloorDiv", swapped=True)
    __pow__, __rpow__ = _binary("Pow"), _binary("Pow", swapped=True)
    __matmul__, __rmatmul__ = _binary("MatMul"), _binary("MatMul", swapped=True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __eq__, __ne__ = _binary("Equal"), _binary("NotEqual")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        """The value of a lone element. Otherwise true, because SINGA programs write `if self.bias:`."""
        return self.stores_grad or self.size() != 1 or bool(self.data.item())

    def __float__(self) -> float:
        """The value of a lone element."""
        return float(self.data.item())

    def __int__(self) -> int:
        """The same, cut towards 0."""
        return int(self.data.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """The values for `np.asarray`, with its `dtype` and `copy`."""
        return np.array(self.data, dtype, copy=copy)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle is a leaf."""
        return {**vars(self), "creator": None}

    def __repr__(self) -> str:
        return np.array2string(self.data) if isinstance(self.data, np.ndarray) else repr(self.data)


def constant(data: Any) -> Tensor:
    """A leaf that needs no gradient, around `data` itself."""
    tensor = Tensor.__new__(Tensor)
    tensor.data = data
    return tensor


def digest(x: Tensor) -> int:
    """A checksum of the values, to tell whether two copies of a tensor agree."""
    return zlib.crc32(x.data.ravel().view(np.uint8).data)


def apply(
    op: Operator,
    inputs: Sequence[Tensor | None],
    attributes: Mapping[str, Any],
    output_count: int = 1,
    known: list[Any] | None = None,
) -> list[Tensor]:
    results, tape_node, requires_grad = record(op, inputs, attributes, output_count, known)
    outputs = [constant(y) for y in results]
    for index, y in enumerate(outputs if tape_node else ()):
        y.creator, y.output_index, y.requires_grad = tape_node, index, requires_grad
    return outputs


def as_tensor(x: Any, dtype: DType | None = None) -> Tensor:
    """`x` as a Tensor, and of `dtype` if that is given. Anything but a Tensor is copied into a constant."""
    if isinstance(x, Tensor):
        return x if dtype is None or x.data.dtype == dtype else x.as_type(dtype)
    array = array_from(x)
    try:
        return constant(np.array(array if dtype is None else x, dtype))
    except OverflowError as error:
        raise InputError(str(error)) from error


def call(name: str, *inputs: Any, **attributes: Any) -> Tensor:
    """One operator with one output. None leaves an input or an attribute out."""
    return call_many(1, name, *inputs, **attributes)[0]


def call_many(count: int, name: str, *inputs: Any, domain: str = "", **attributes: Any) -> list[Tensor]:
    operands = [None if x is None else as_tensor(x) for x in inputs]
    while operands and operands[-1] is None:
        operands.pop()
    return apply(find(name, domain), operands, {k: v for k, v in attributes.items() if v is not None}, count)


def alike(*operands: Any, fractional: bool = False) -> list[Any]:
    """The operands in one type, which ONNX demands. Tensors choose it; other values only make it a float."""
    given = [x for x in operands if x is not None]
    held = {x.data.dtype for x in given if isinstance(x, Tensor)} or {array_from(x).dtype for x in given}
    floats = {dtype for dtype in held if is_float(dtype)}
    if floats:
        dtype = floats.pop() if len(floats) == 1 else max(FLOAT32, *floats, key=lambda d: d.itemsize)
    elif fractional or any(is_float(array_from(x).dtype) for x in given) or held == {np.dtype(bool)}:
        dtype = FLOAT32
    else:
        dtype = np.result_type(*held)
    return [None if x is None else as_tensor(x, dtype) for x in operands]


def python_operator(name: str, a: Any, b: Any) -> Tensor:
    """What `a + b` and the like mean. As in SINGA, a comparison gives 0.0 or 1.0."""
    a, b = alike(a, b, fractional=name == "Div")
    if name == "NotEqual":
        return call("Not", call("Equal", a, b)).as_type(FLOAT32)
    if name == "FloorDiv":
        return call("Floor", a / b) if is_float(a.data.dtype) else call("Div", a - call("Mod", a, b), b)
    return call(name, a, b).as_type(FLOAT32) if name in _COMPARISONS else call(name, a, b)


def whole(x: Any) -> Tensor:
    """Indices or sizes as int64. SINGA programs often hold them as floats."""
    values = array_from(x)
    if not is_integer(values.dtype) and (values.dtype == bool or (values != np.floor(values)).any()):
        raise InputError(f"expected whole numbers, not these {values.dtype} values")
    return as_tensor(x, INT64)


def integers(sizes: Any) -> Tensor:
    """A 1-D int64 operand from a number, a Tensor, or a list that mixes the two."""
    if isinstance(sizes, list | tuple) and any(isinstance(size, Tensor) for size in sizes):
        return call("Concat", *map(integers, sizes), axis=0)
    if not isinstance(sizes, Tensor):
        return whole(array_from(sizes).reshape(-1))
    return whole(sizes if sizes.ndim() == 1 else call("Reshape", sizes, [-1]))


def _index(x: Tensor, key: Any) -> Tensor:
    """NumPy's indexing by integers, slices, None, `...` and at most one array of indices."""
    keys = indexing.spelled_out(key if isinstance(key, tuple) else (key,), x.ndim())
    on_axes = list(enumerate(k for k in keys if k is not None))
    slices = {
        axis: indexing.bounds(k)
        for axis, k in on_axes
        if isinstance(k, slice) and not indexing.is_everything(k)
    }
    for axis, k in on_axes:  # a comparison gives floats, which would be taken for the indices 0 and 1
        is_shaped_alike = isinstance(k, Tensor) and k.ndim() and k.shape == x.shape[axis : axis + k.ndim()]
        if is_shaped_alike and not is_integer(k.data.dtype) and np.isin(k.data, (0, 1)).all():
            raise InputError("a mask cannot be an index; use autograd.where, or give the indices as integers")
    picks = {axis: whole(k) for axis, k in on_axes if not isinstance(k, slice)}
    if any(k.ndim() for k in picks.values()) and (len(picks) > 1 or len(on_axes) < len(keys)):
        raise InputError("an array of indices can be combined only with slices; index in two steps")
    if slices:
        starts, ends, steps = map(integers, zip(*slices.values(), strict=True))
        x = call("Slice", x, starts, ends, integers(list(slices)), steps)
    for axis in reversed(picks):
        x = call("Gather", x, picks[axis], axis=axis)
    kept = [k for k in keys if k is None or isinstance(k, slice)]
    if new_axes := [axis for axis, k in enumerate(kept) if k is None]:
        return call("Unsqueeze", x, new_axes)
    return x if slices or picks else call("Identity", x)


def line_of(matrix: Tensor, vector: Any, axis: int) -> Tensor:
    """A vector as a column (axis 0) or a row (axis 1) that fits a matrix."""
    line = as_tensor(vector)
    if matrix.ndim() != 2 or line.size() != matrix.shape[axis]:
        kind = "row" if axis else "column"
        raise InputError(f"shape {line.shape} is no {kind} of a matrix of shape {matrix.shape}")
    return line.reshape([1, -1] if axis else [-1, 1])


def _repeat(x: Tensor, repeats: int | Sequence[int], axis: int | None) -> Tensor:
    x, axis = (x.reshape([-1]), 0) if axis is None else (x, axis)
    counts = whole(repeats).data
    if not -x.ndim() <= axis < x.ndim() or counts.shape not in ((), (x.shape[axis],)) or (counts < 0).any():
        raise InputError(f"shape {x.shape} cannot be repeated {repeats} times along axis {axis}")
    if counts.ndim or not counts:
        return call("Gather", x, np.arange(x.shape[axis]).repeat(counts), axis=axis)
    # From the size at run time, so that the axis may be exported as a dynamic one.
    positions = call("Range", np.int64(0), call("Shape", x)[axis] * counts, np.int64(1))
    return call("Gather", x, call("Div", positions, counts), axis=axis)
