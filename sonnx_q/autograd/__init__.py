"""SINGA's `autograd` module: recorded functions, their class forms, and gradients.

Elementwise functions broadcast as NumPy's do, and take numbers, lists and arrays too. Sizes and positions may
be Tensors, so that an export computes them. Operands that do not fit each other raise `InputError`.

A loss has shape (1,), and no gradient flows into its target. Each class is the `Operator` form of a function,
apart from the layers, which SINGA 3.0 kept here.

Attributes:
    training: Whether values are kept for `backward`, and BatchNorm, Dropout and quantizers act as in
        training. It holds for the whole process, and starts as False.
"""

import sys
from types import ModuleType
from typing import Any

from sonnx_q.autograd.classes import CLASSES, Operator
from sonnx_q.eager.backward import backward, gradients
from sonnx_q.eager.tape import Mode, no_record
from sonnx_q.functional.elementwise import (
    _and,
    _not,
    _or,
    _xor,
    abs,
    acos,
    acosh,
    add,
    add_bias,
    asin,
    asinh,
    atan,
    atanh,
    cast,
    ceil,
    clip,
    cos,
    cosh,
    div,
    elu,
    equal,
    erf,
    exp,
    floor,
    gelu,
    greater,
    hardsigmoid,
    identity,
    leakyrelu,
    less,
    log,
    max,
    mean,
    min,
    mul,
    negative,
    pow,
    prelu,
    reciprocal,
    relu,
    round,
    rounde,
    selu,
    sigmoid,
    sign,
    silu,
    sin,
    sinh,
    softplus,
    softsign,
    sqrt,
    sub,
    sum,
    tan,
    tanh,
    where,
)
from sonnx_q.functional.losses import (
    binary_cross_entropy,
    cross_entropy,
    ctc_loss,
    kl_divergence,
    mse_loss,
    ranking_loss,
    softmax_cross_entropy,
)
from sonnx_q.functional.network import (
    attention,
    batchnorm_2d,
    conv2d,
    cossim,
    dropout,
    gemm,
    globalaveragepool,
    layer_norm,
    matmul,
    pooling_2d,
    rms_norm,
    softmax,
)
from sonnx_q.functional.shapes import (
    arange,
    cat,
    constant_of_shape,
    depth_to_space,
    embedding,
    expand,
    flatten,
    gather,
    nonzero,
    onehot,
    pad,
    reduce_max,
    reduce_mean,
    reduce_sum,
    reshape,
    scatter_elements,
    shape,
    slice,
    space_to_depth,
    split,
    squeeze,
    tile,
    transpose,
    unsqueeze,
    upsample,
)
from sonnx_q.layer import sized

__all__ = [
    "Operation",
    "Operator",
    "_and",
    "_not",
    "_or",
    "_xor",
    "abs",
    "acos",
    "acosh",
    "add",
    "add_bias",
    "arange",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "attention",
    "backward",
    "batchnorm_2d",
    "binary_cross_entropy",
    "cast",
    "cat",
    "ceil",
    "clip",
    "constant_of_shape",
    "conv2d",
    "cos",
    "cosh",
    "cossim",
    "cross_entropy",
    "ctc_loss",
    "depth_to_space",
    "div",
    "dropout",
    "elu",
    "embedding",
    "equal",
    "erf",
    "exp",
    "expand",
    "flatten",
    "floor",
    "gather",
    "gelu",
    "gemm",
    "globalaveragepool",
    "gradients",
    "greater",
    "hardsigmoid",
    "identity",
    "kl_divergence",
    "layer_norm",
    "leakyrelu",
    "less",
    "log",
    "matmul",
    "max",
    "mean",
    "min",
    "mse_loss",
    "mul",
    "negative",
    "no_record",
    "nonzero",
    "onehot",
    "pad",
    "pooling_2d",
    "pow",
    "prelu",
    "ranking_loss",
    "reciprocal",
    "reduce_max",
    "reduce_mean",
    "reduce_sum",
    "relu",
    "reshape",
    "rms_norm",
    "round",
    "rounde",
    "scatter_elements",
    "selu",
    "shape",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sinh",
    "slice",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "softsign",
    "space_to_depth",
    "split",
    "sqrt",
    "squeeze",
    "sub",
    "sum",
    "tan",
    "tanh",
    "tile",
    "training",
    "transpose",
    "unsqueeze",
    "upsample",
    "where",
]
__all__ += list(CLASSES)
__all__ += ["LSTM", "AvgPool1d", "AvgPool2d", "BatchNorm2d", "Conv2d", "Layer", "Linear"]
__all__ += ["RNN", "MaxPool1d", "MaxPool2d", "Pooling2d", "SeparableConv2d"]

Operation = Operator
training: bool


class _Module(ModuleType):
    @property
    def training(self) -> bool:
        return Mode.training

    @training.setter
    def training(self, value: bool) -> None:
        Mode.training = bool(value)


def __getattr__(name: str) -> Any:
    if name in CLASSES:
        return CLASSES[name]
    if name in __all__:
        return getattr(sized, name)  # SINGA 3.0's layers
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


sys.modules[__name__].__class__ = _Module
