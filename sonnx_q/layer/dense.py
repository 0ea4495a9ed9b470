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
    """x @ W + b along the last axis. The older `Linear(in, out[, bias])` is accepted too."""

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
        return x @ w if b is None else x @ w + b


class Gemm(QuantizableLayer):
    """alpha * x @ W + beta * b, with either matrix transposed first."""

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
    """A table with a row for each of `input_dim` indices."""

    def __init__(self, input_dim: int, output_dim: int, initializer: str = "gaussian") -> None:
        if initializer not in ("gaussian", "uniform"):
            raise InputError(f"initializer is {initializer!r}; expected 'gaussian' or 'uniform'")
        self.input_dim, self.output_dim = input_dim, output_dim
        table = parameter(None, input_dim, output_dim)
        self.W = table.uniform(-1, 1) if initializer == "uniform" else table.gaussian(0, 1)

    def from_pretrained(self, W: Any, freeze: bool = True) -> None:
        self.set_params({str(self.W.name): W})
        self.W.requires_grad = not freeze

    def forward(self, x: Tensor) -> Tensor:
        return shapes.embedding(x, self.W)


class MultiHeadAttention(Layer):
    """Attention of `x` (batch, length, embed_dim) to `memory`, by default itself.

    With fewer `num_kv_heads` than `num_heads`, groups of heads share their keys and values.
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
        memory = x if memory is None else memory
        q, k, v = map(self.split_heads, (self.query(x), self.key(memory), self.value(memory)))
        return self.output(self.join_heads(network.attention(q, k, v, mask, self.is_causal)))

    def split_heads(self, x: Tensor) -> Tensor:
        """From (batch, length, features) to (batch, heads, length, size)."""
        return x.reshape([0, 0, x.shape[2] // self.head_size, self.head_size]).transpose((0, 2, 1, 3))

    def join_heads(self, x: Tensor) -> Tensor:
        return x.transpose((0, 2, 1, 3)).reshape([0, 0, x.shape[1] * self.head_size])
