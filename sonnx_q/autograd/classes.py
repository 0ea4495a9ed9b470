"""The class form of each function: `Reshape(shape)(x)` is `(reshape(x, shape),)`."""

import copy
from collections.abc import Callable
from typing import Any

from sonnx_q.eager.custom import custom
from sonnx_q.eager.tensor import Tensor, apply, array_from, as_tensor
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.functional import elementwise, losses, network, shapes


class Operator:
    """Takes settings when it is made and Tensors when it is called, and returns a tuple of Tensors.

    A program's own subclass writes `forward` and `backward` on NumPy arrays. It trains, but is not exported.

    Args:
        *values: The settings, in order. This class has one, `name`, and a subclass may have its own.
        **named: The same by name.

    Example:
        >>> class Cube(autograd.Operator):
        ...     def forward(self, x):
        ...         self.x = x
        ...         return x**3
        ...     def backward(self, dy):
        ...         return 3 * self.x**2 * dy
        >>> autograd.training = True
        >>> [y] = Cube()(w)
        >>> autograd.gradients(y, dy=1)[id(w)]
        [ 3. 12.]
    """

    function: Callable[..., Any]
    settings: tuple[str, ...] = ("name",)

    def __init__(self, *values: Any, **named: Any) -> None:
        if len(values) > len(self.settings) or not named.keys() <= set(self.settings[len(values) :]):
            raise InputError(f"{type(self).__name__} takes ({', '.join(self.settings)})")
        vars(self).update(zip(self.settings, values, strict=False), **named)

    def __call__(self, *xs: Tensor) -> tuple[Tensor, ...]:
        """The results for the Tensors `xs`, always as a tuple."""
        kind = type(self)
        if not hasattr(kind, "function") or (kind.forward, kind.backward) != (
            Operator.forward,
            Operator.backward,
        ):
            return self._call_own(list(map(as_tensor, xs)))
        given = {name: value for name, value in vars(self).items() if name in self.settings}
        result = kind.function(*xs, **given)
        return result if isinstance(result, tuple) else (result,)

    def _call_own(self, xs: list[Tensor]) -> tuple[Tensor, ...]:
        """Arrays are copied both ways, so that the subclass may write to them."""
        self.requires_grad = any(x.requires_grad for x in xs)
        given = self.forward(*(x.data.copy() for x in xs))
        results = [array_from(y).copy() for y in (given if isinstance(given, tuple | list) else [given])]
        # The copy keeps what this call stored for `backward`, if the instance is called again before that.
        attributes = {"operation": copy.copy(self), "take_results": [results].pop}
        return tuple(apply(custom, xs, attributes, len(results)))

    def forward(self, *xs: Array) -> Any:
        """Write this to give an array, or a tuple of them, from the arrays `xs`."""
        raise UnsupportedError(f"{type(self).__name__} has no forward on arrays; call it with Tensors")

    def backward(self, *dys: Array) -> Any:
        """Write this to give the gradient of each input, or None, from those of the results, `dys`."""
        raise UnsupportedError(f"{type(self).__name__} has no backward of its own; use autograd.backward")


_UNARY = (
    "Abs Acos Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Identity Log Negative Reciprocal ReLU "
    "Round Rounde Sigmoid Sign Sin Sinh SoftPlus SoftSign Sqrt Tan Tanh"
)
_BINARY = "Add Div Equal Greater Less Max Mean Min Mul Pow PRelu Sub Sum"
# A class's function, its settings, and the arguments of an example.
_FORMS: dict[str, tuple[Callable[..., Any], str, str]] = {
    **{name: (getattr(elementwise, name.lower()), "", "()(m / 10)") for name in _UNARY.split()},
    **{name: (getattr(elementwise, name.lower()), "", "()(m, m)") for name in _BINARY.split()},
    **{name: (getattr(elementwise, f"_{name.lower()}"), "", "()(m, m > 2)") for name in ("And", "Or", "Xor")},
    "Acosh": (elementwise.acosh, "", "()(m)"),
    "AddBias": (elementwise.add_bias, "axis", "(0)(m, m[0])"),
    "BinaryCrossEntropy": (losses.binary_cross_entropy, "t", "(m > 3)(m / 10)"),
    "Cast": (elementwise.cast, "to", "(tensor.int32)(m)"),
    "Clip": (elementwise.clip, "min max", "(2, 5)(m)"),
    "Concat": (lambda *xs, axis=0: shapes.cat(xs, axis), "axis", "(1)(m, m)"),
    "ConstantOfShape": (shapes.constant_of_shape, "value", "(7)(autograd.shape(m))"),
    "CosSim": (network.cossim, "", "()(m, m)"),
    "CrossEntropy": (losses.cross_entropy, "t", "(np.eye(2, 3))(autograd.softmax(m))"),
    "DepthToSpace": (shapes.depth_to_space, "blocksize mode", "(2)(image.reshape([1, 4, 2, 2]))"),
    "Dropout": (network.dropout, "seed ratio", "(ratio=0.1)(m)"),
    "Elu": (elementwise.elu, "alpha", "(1.0)(-m)"),
    "Embedding": (shapes.embedding, "", "()([1, 0], m)"),
    "Expand": (shapes.expand, "shape", "([4, 2, 3])(m)"),
    "Flatten": (shapes.flatten, "axis", "(1)(image)"),
    "Gather": (shapes.gather, "axis indices", "(1, [2, 0])(m)"),
    "Gemm": (network.gemm, "alpha beta transA transB", "(transB=1)(m, m)"),
    "GlobalAveragePool": (network.globalaveragepool, "data_format", "()(image)"),
    "HardSigmoid": (elementwise.hardsigmoid, "alpha gamma", "(1 / 6, 0.5)(m)"),
    "LeakyRelu": (elementwise.leakyrelu, "a", "(0.1)(-m)"),
    "Matmul": (network.matmul, "", "()(m, m.T())"),
    "MeanSquareError": (losses.mse_loss, "t", "(m + 1)(m)"),
    "NonZero": (shapes.nonzero, "", "()(m > 4)"),
    "Not": (elementwise._not, "", "()(m > 2)"),
    "OneHot": (
        lambda x, axis, depth, values: shapes.onehot(axis, x, depth, values),
        "axis depth values",
        "(-1, 7, [0, 1])(m)",
    ),
    "Pad": (shapes.pad, "mode pads constant", '("edge", [0, 1, 0, 1])(m)'),
    "RankingLoss": (losses.ranking_loss, "M", "(0.5)(m, m)"),
    "ReduceMean": (shapes.reduce_mean, "axes keepdims", "([1], 0)(m)"),
    "ReduceSum": (shapes.reduce_sum, "axes keepdims", "([1], 0)(m)"),
    "Reshape": (shapes.reshape, "shape", "([3, 2])(m)"),
    "ScatterElements": (shapes.scatter_elements, "indices updates axis", "([[2]], [[0]], 1)(m)"),
    "SeLU": (elementwise.selu, "alpha gamma", "()(-m)"),
    "Shape": (shapes.shape, "", "()(m)"),
    "Slice": (shapes.slice, "starts ends axes steps", "([0], [2], [1])(m)"),
    "SoftMax": (network.softmax, "axis", "(1)(m)"),
    "SoftMaxCrossEntropy": (losses.softmax_cross_entropy, "t", "([2, 0])(m)"),
    "SpaceToDepth": (shapes.space_to_depth, "blocksize mode", "(2)(image)"),
    "Split": (shapes.split, "axis parts num_output", "(1, [1, 2])(m)"),
    "Squeeze": (shapes.squeeze, "axis", "([0])(image)"),
    "Tile": (shapes.tile, "repeats", "([1, 2])(m)"),
    "Transpose": (lambda x, perm=None: shapes.transpose(x, perm), "perm", "([1, 0])(m)"),
    "Unsqueeze": (shapes.unsqueeze, "axis", "([0])(m)"),
    "UpSample": (shapes.upsample, "mode scales", '("nearest", [1, 1, 2, 2])(image)'),
    "Where": (elementwise.where, "condition", "(m > 2)(m, -m)"),
}
_WRAPPED = {"Concat": "cat", "OneHot": "onehot", "Transpose": "transpose"}


def _class_form(name: str, function: Callable[..., Any], settings: str, example: str) -> type[Operator]:
    made_with = f", made with `{', '.join(settings.split())}`" if settings else ""
    summary = f"`{_WRAPPED.get(name, function.__name__)}` as an `Operator`{made_with}."
    members = {
        "function": function,
        "settings": tuple(settings.split()),
        "__module__": "sonnx_q.autograd",
        "__doc__": f"{summary}\n\nExample:\n    >>> ys = autograd.{name}{example}",
    }
    return type(name, (Operator,), members)


CLASSES = {name: _class_form(name, *form) for name, form in _FORMS.items()}
