"""SINGA's `autograd` module: recorded functions, their class forms, and gradients."""

import sys
from types import ModuleType
from typing import Any

import sonnx_q.ops  # noqa: F401 (registers the operators)
from sonnx_q.autograd.classes import CLASSES, Operator
from sonnx_q.autograd.elementwise import (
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
from sonnx_q.autograd.losses import (
    binary_cross_entropy,
    cross_entropy,
    mse_loss,
    ranking_loss,
    softmax_cross_entropy,
)
from sonnx_q.autograd.network import (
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
from sonnx_q.autograd.shapes import (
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
from sonnx_q.core.backward import backward, gradients
from sonnx_q.core.tape import Mode, no_record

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
"""Whether values are kept for `backward`, and BatchNorm, Dropout and quantizers act as in training."""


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
        from sonnx_q.layer import sized  # SINGA 3.0's layers, which are built on this module

        return getattr(sized, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


sys.modules[__name__].__class__ = _Module
