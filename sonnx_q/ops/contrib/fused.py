"""What ONNX Runtime's optimizer fuses: products with activations, and the Gelus."""

from collections.abc import Sequence
from typing import Any

from sonnx_q.errors import UnsupportedError
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.composing import activated, cast_like, number_like, plus, times, widened
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.windows import Sizes

DOMAIN = "com.microsoft"

# The attributes that an activation's parameters stand for, in order.
_PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Celu": ("alpha",),
    "Selu": ("alpha", "gamma"),
}


@expansion("FusedConv", domain=DOMAIN)
def fused_conv(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Value:
    placing: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    inputs = (operand and widened(g, operand) for operand in (x, weight, bias))
    y = plus(g, g("Conv", *inputs, group=group, kernel_shape=kernel_shape, **placing), residual)
    if activation == "Clip":
        y = g("Clip", y, *(number_like(g, bound, y) for bound in activation_params))
    elif activation:
        names = choice("activation", activation, _PARAMETERS)
        y = activated(g, activation, y, **dict(zip(names, activation_params, strict=False)))
    return cast_like(g, y, x)


@expansion("FusedGemm", domain=DOMAIN)
def fused_gemm(
    g: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    inputs = (operand and widened(g, operand) for operand in (a, b, c))
    y = g("Gemm", *inputs, alpha=alpha, beta=beta, transA=transA, transB=transB)
    if activation:
        given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
        y = activated(
            g, activation, y, **{n: given[n] for n in choice("activation", activation, _PARAMETERS)}
        )
    return cast_like(g, y, a)


def _transposed(g: Builder, x: Value, swaps_last: int, moves_first: int) -> Value:
    if not (swaps_last or moves_first):
        return x
    sizes = sizes_of(x)
    if sizes is None and moves_first:
        raise UnsupportedError("transposing the batch needs an operand whose rank is known before the run")
    if sizes is None:
        return g("Einsum", x, equation="...ij->...ji")
    order = list(range(len(sizes)))
    if moves_first:
        order.insert(-1, order.pop(0))
    if swaps_last:
        order[-2:] = order[-2:][::-1]
    return g("Transpose", x, perm=order)


@expansion("FusedMatMul", domain=DOMAIN)
def fused_matmul(
    g: Builder,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    left, right = _transposed(g, a, transA, transBatchA), _transposed(g, b, transB, transBatchB)
    if alpha == 1:
        return g("MatMul", left, right)
    return cast_like(g, times(g, g("MatMul", widened(g, left), widened(g, right)), alpha), a)


@expansion("TransposeMatMul", domain=DOMAIN)
def transpose_matmul(
    g: Builder, a: Value, b: Value, *, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Value:
    return fused_matmul(g, a, b, alpha=alpha, transA=transA, transB=transB)


@expansion("Gelu", domain=DOMAIN)
def gelu(g: Builder, x: Value) -> Value:
    return g("Gelu", x)


@expansion("BiasGelu", domain=DOMAIN)
def bias_gelu(g: Builder, x: Value, bias: Value) -> Value:
    return cast_like(g, g("Gelu", plus(g, widened(g, x), bias)), x)


@expansion("FastGelu", domain=DOMAIN)
def fast_gelu(g: Builder, x: Value, bias: Value | None = None) -> Value:
    total = x if bias is None else plus(g, widened(g, x), bias)
    return cast_like(g, g("Gelu", total, approximate="tanh"), x)


@expansion("QuickGelu", domain=DOMAIN)
def quick_gelu(g: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    wide = widened(g, x)
    return cast_like(g, g("Mul", wide, g("Sigmoid", times(g, wide, alpha))), x)
