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
    """

    function: Callable[..., Any]
    settings: tuple[str, ...] = ("name",)

    def __init__(self, *values: Any, **named: Any) -> None:
        if len(values) > len(self.settings) or not named.keys() <= set(self.settings[len(values) :]):
            raise InputError(f"{type(self).__name__} takes ({', '.join(self.settings)})")
        vars(self).update(zip(self.settings, values, strict=False), **named)

    def __call__(self, *xs: Tensor) -> tuple[Tensor, ...]:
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
        """An array, or a tuple of them."""
        raise UnsupportedError(f"{type(self).__name__} has no forward on arrays; call it with Tensors")

    def backward(self, *dys: Array) -> Any:
        """The gradient of each input, or None, from that of each result."""
        raise UnsupportedError(f"{type(self).__name__} has no backward of its own; use autograd.backward")


_PLAIN = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Equal Erf Exp Floor Greater Identity Less "
    "Log Max Mean Min Mul Negative Pow PRelu Reciprocal ReLU Round Rounde Sigmoid Sign Sin Sinh "
    "SoftPlus SoftSign Sqrt Sub Sum Tan Tanh"
)
_FORMS: dict[str, tuple[Callable[..., Any], str]] = {
    **{name: (getattr(elementwise, name.lower()), "") for name in _PLAIN.split()},
    **{name: (getattr(elementwise, f"_{name.lower()}"), "") for name in ("And", "Or", "Xor", "Not")},
    "AddBias": (elementwise.add_bias, "axis"),
    "BinaryCrossEntropy": (losses.binary_cross_entropy, "t"),
    "Cast": (elementwise.cast, "to"),
    "Clip": (elementwise.clip, "min max"),
    "Concat": (lambda *xs, axis=0: shapes.cat(xs, axis), "axis"),
    "ConstantOfShape": (shapes.constant_of_shape, "value"),
    "CosSim": (network.cossim, ""),
    "CrossEntropy": (losses.cross_entropy, "t"),
    "DepthToSpace": (shapes.depth_to_space, "blocksize mode"),
    "Dropout": (network.dropout, "seed ratio"),
    "Elu": (elementwise.elu, "alpha"),
    "Embedding": (shapes.embedding, ""),
    "Expand": (shapes.expand, "shape"),
    "Flatten": (shapes.flatten, "axis"),
    "Gather": (shapes.gather, "axis indices"),
    "Gemm": (network.gemm, "alpha beta transA transB"),
    "GlobalAveragePool": (network.globalaveragepool, "data_format"),
    "HardSigmoid": (elementwise.hardsigmoid, "alpha gamma"),
    "LeakyRelu": (elementwise.leakyrelu, "a"),
    "Matmul": (network.matmul, ""),
    "MeanSquareError": (losses.mse_loss, "t"),
    "NonZero": (shapes.nonzero, ""),
    "OneHot": (lambda x, axis, depth, values: shapes.onehot(axis, x, depth, values), "axis depth values"),
    "Pad": (shapes.pad, "mode pads constant"),
    "RankingLoss": (losses.ranking_loss, "M"),
    "ReduceMean": (shapes.reduce_mean, "axes keepdims"),
    "ReduceSum": (shapes.reduce_sum, "axes keepdims"),
    "Reshape": (shapes.reshape, "shape"),
    "ScatterElements": (shapes.scatter_elements, "indices updates axis"),
    "SeLU": (elementwise.selu, "alpha gamma"),
    "Shape": (shapes.shape, ""),
    "Slice": (shapes.slice, "starts ends axes steps"),
    "SoftMax": (network.softmax, "axis"),
    "SoftMaxCrossEntropy": (losses.softmax_cross_entropy, "t"),
    "SpaceToDepth": (shapes.space_to_depth, "blocksize mode"),
    "Split": (shapes.split, "axis parts num_output"),
    "Squeeze": (shapes.squeeze, "axis"),
    "Tile": (shapes.tile, "repeats"),
    "Transpose": (lambda x, perm=None: shapes.transpose(x, perm), "perm"),
    "Unsqueeze": (shapes.unsqueeze, "axis"),
    "UpSample": (shapes.upsample, "mode scales"),
    "Where": (elementwise.where, "condition"),
}
CLASSES: dict[str, type[Operator]] = {
    name: type(
        name,
        (Operator,),
        {"function": function, "settings": tuple(settings.split()), "__module__": "sonnx_q.autograd"},
    )
    for name, (function, settings) in _FORMS.items()
}
