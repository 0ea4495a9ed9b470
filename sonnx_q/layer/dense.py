"""Layers that are a matrix: products, embeddings and attention."""

import math
from collections.abc import Sequence
from typing import Any

from sonnx_q.eager.tensor import Tensor
from sonnx_q.errors import InputError
from sonnx_q.functional import network, shapes
from sonnx_q.layer.base import Layer, parameter
from sonnx_q.layer.quantizer import QuantizableLayer
from sonnx_q.ops.traits import matrix_axes


class Linear(QuantizableLayer):
    """`x @ W + b` along the last axis.

    Args:
        out_features: The size of that axis in the result.
        *older: For SINGA's older form, `Linear(in_features, out_features[, bias])`.
        bias: Whether there is a `b`.

    Example:
        >>> dense = layer.Linear(5)
        >>> dense(m).shape, dense.W.shape
        ((2, 5), (3, 5))
    """

    def __init__(self, out_features: int, *older: Any, bias: bool = True) -> None:
        if older and isinstance(older[0], bool):
            older = (out_features, *older)
        self.out_features = older[0] if older else out_features
        self.bias = older[1] if len(older) > 1 else bias

    def initialize(self, x: Tensor) -> None:
        self.in_features = x.shape[-1]
        spread = math.sqrt(2 / (self.in_features + self.out_features))
        self.W = parameter(x, self.in_features, self.out_features).gaussian(0, spread)
        self.b = parameter(x, self.out_features) if self.bias else None

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.W.shape[0]:
            raise InputError(f"{self.name or 'Linear'} takes {self.W.shape[0]} features; got shape {x.shape}")
        x, w, b = self.operands(x, matrix_axes({}))
        return x @ w if b is None else network.affine(x, w, b)


class Gemm(QuantizableLayer):
    """`alpha * x @ W + beta * b`, for a matrix `x`.

    Args:
        nb_kernels: The columns of the result.
        transA: Transpose `x` first.
        transB: Store `W` transposed.
        bias: Whether there is a `b`.
        bias_shape: By default (1, nb_kernels).

    Example:
        >>> dense = layer.Gemm(5)
        >>> dense(m).shape, dense.W.shape
        ((2, 5), (5, 3))
    """

    def __init__(
        self,
        nb_kernels: int,
        alpha: float = 1.0,
        beta: float = 1.0,
        transA: bool = False,
        transB: bool = True,
        bias: bool = True,
        bias_shape: Sequence[int] | None = None,
    ) -> None:
        self.nb_kernels, self.alpha, self.beta = nb_kernels, alpha, beta
        self.transA, self.transB = int(transA), int(transB)
        self.bias, self.bias_shape = bias, bias_shape

    def initialize(self, x: Tensor) -> None:
        self.in_features = x.shape[0 if self.transA else -1]
        sizes = (self.in_features, self.nb_kernels)
        self.W = parameter(x, *(sizes[::-1] if self.transB else sizes)).gaussian(0, math.sqrt(2 / sum(sizes)))
        self.b = parameter(x, *(self.bias_shape or (1, self.nb_kernels))) if self.bias else None

    def forward(self, x: Tensor) -> Tensor:
        operands = self.operands(x, matrix_axes({"transA": self.transA, "transB": self.transB}))
        return network.gemm(*operands, self.alpha, self.beta, self.transA, self.transB)


class Embedding(Layer):
    """A table `W` with a row of `output_dim` values for each of `input_dim` indices.

    The `initializer` is "gaussian", of variance 1, or "uniform", from -1 to 1.

    Example:
        >>> table = layer.Embedding(2, 3)
        >>> table.from_pretrained(m)
        >>> table(Tensor(data=[1]))
        [[4. 5. 6.]]
    """

    def __init__(self, input_dim: int, output_dim: int, initializer: str = "gaussian") -> None:
        if initializer not in ("gaussian", "uniform"):
            raise InputError(f"initializer is {initializer!r}; expected 'gaussian' or 'uniform'")
        self.input_dim, self.output_dim = input_dim, output_dim
        table = parameter(None, input_dim, output_dim)
        self.W = table.uniform(-1, 1) if initializer == "uniform" else table.gaussian(0, 1)

    def from_pretrained(self, W: Any, freeze: bool = True) -> None:
        """Copy `W` into the table. With `freeze`, training leaves it alone."""
        self.set_params({str(self.W.name): W})
        self.W.requires_grad = not freeze

    def forward(self, x: Tensor) -> Tensor:
        return shapes.embedding(x, self.W)


class MultiHeadAttention(Layer):
    """`autograd.attention` between the linear layers `query`, `key` and `value`, and `output`.

    Args:
        embed_dim: The features of the queries, and of the result.
        num_heads: Into how many heads they are cut.
        num_kv_heads: If fewer, groups of heads share their keys and values.
        bias: Whether the linear layers have one.
        is_causal: Hide later positions.

    Example:
        >>> layer.MultiHeadAttention(8, 2, is_causal=True)(Tensor((1, 5, 8))).shape
        (1, 5, 8)
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        bias: bool = True,
        is_causal: bool = False,
    ) -> None:
        shared = num_kv_heads or num_heads
        if embed_dim % num_heads or num_heads % shared:
            raise InputError(f"{embed_dim} features cannot be cut into {num_heads} heads in {shared} groups")
        self.head_size, self.is_causal = embed_dim // num_heads, is_causal
        self.query = Linear(embed_dim, bias=bias)
        self.key = Linear(shared * self.head_size, bias=bias)
        self.value = Linear(shared * self.head_size, bias=bias)
        self.output = Linear(embed_dim, bias=bias)

    def forward(self, x: Tensor, memory: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """Attention of `x` (batch, length, features) to `memory`, by default itself, under `mask`."""
        memory = x if memory is None else memory
        q, k, v = map(self.split_heads, (self.query(x), self.key(memory), self.value(memory)))
        return self.output(self.join_heads(network.attention(q, k, v, mask, self.is_causal)))

    def split_heads(self, x: Tensor) -> Tensor:
        """`x` from (batch, length, features) to (batch, heads, length, size)."""
        return x.reshape([0, 0, x.shape[2] // self.head_size, self.head_size]).transpose((0, 2, 1, 3))

    def join_heads(self, x: Tensor) -> Tensor:
        """The reverse of `split_heads` on `x`."""
        return x.transpose((0, 2, 1, 3)).reshape([0, 0, x.shape[1] * self.head_size])
