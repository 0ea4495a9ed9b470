"""What ONNX Runtime's optimizer fuses: products with activations, and the Gelus."""

from collections.abc import Sequence
from typing import Any

from sonnx_q.errors import UnsupportedError
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.composing import cast_like, number_like, plus, times, widened
from sonnx_q.ops.registry import expansion

DOMAIN = "com.microsoft"

# The attributes that an activation's parameters stand for, in order.
_PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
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
    **attributes: Any,
) -> Value:
    y = plus(g, g("Conv", x, weight, bias, **attributes), residual)
    if activation == "Clip":
        return g("Clip", y, *(number_like(g, bound, y) for bound in activation_params))
    if not activation:
        return y
    parameters: dict[str, Any] = dict(
        zip(choice("activation", activation, _PARAMETERS), activation_params, strict=False)
    )
    return g(activation, y, **parameters)


@expansion("FusedGemm", domain=DOMAIN)
def fused_gemm(g: Builder, *inputs: Value | None, activation: str, **attributes: Any) -> Value:
    names = choice("activation", activation, _PARAMETERS)
    parameters = {name: attributes.pop(f"activation_{name}", None) for name in names}
    return g(activation, g("Gemm", *inputs, **attributes), **parameters)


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


expansion("TransposeMatMul", domain=DOMAIN)(fused_matmul.form.function)


@expansion("Gelu", domain=DOMAIN)
def gelu(g: Builder, x: Value) -> Value:
    return g("Gelu", x)


@expansion("BiasGelu", domain=DOMAIN)
def bias_gelu(g: Builder, x: Value, bias: Value) -> Value:
    return g("Gelu", g("Add", x, bias))


@expansion("FastGelu", domain=DOMAIN)
def fast_gelu(g: Builder, x: Value, bias: Value | None = None) -> Value:
    return g("Gelu", plus(g, x, bias), approximate="tanh")


@expansion("QuickGelu", domain=DOMAIN)
def quick_gelu(g: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return g("Mul", x, g("Sigmoid", times(g, x, alpha)))
