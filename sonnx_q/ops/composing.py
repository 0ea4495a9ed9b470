"""Small phrases that expansions share."""

from typing import Any

import numpy as np

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import FLOAT32, HALVES, Array, onnx_type
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.registry import Operator


def ints(*entries: int) -> Array:
    return np.array(entries, np.int64)


def cast_like(g: Builder, x: Value, model: Value) -> Value:
    if (dtype := dtype_of(model)) is None:
        return g("CastLike", x, model)
    return x if x.type == model.type else g("Cast", x, to=int(onnx_type(dtype)))


def number_like(g: Builder, number: float, model: Value) -> Value:
    dtype = dtype_of(model)
    return cast_like(g, g.constant(np.array(number, dtype or FLOAT32)), model)


def widened(g: Builder, x: Value) -> Value:
    """A fused operator rounds only its results, so its parts compute in float32."""
    return g("Cast", x, to=1) if (dtype_of(x) or FLOAT32) in HALVES else x


def plus(g: Builder, x: Value, *terms: Value | None) -> Value:
    for term in terms:
        x = x if term is None else g("Add", x, cast_like(g, term, x))
    return x


def times(g: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else g("Mul", x, number_like(g, factor, x))


def activated(g: Builder, name: str, x: Value, **parameters: Any) -> Value:
    """By a standard activation, or by one that ONNX has dropped and that attributes still name."""
    if name not in ("Affine", "ScaledTanh", "ParametricSoftplus"):
        return g(name, x, **parameters)
    alpha, beta = parameters.get("alpha"), parameters.get("beta")
    if alpha is None or beta is None:
        raise InvalidModelError(f"{name} needs an activation_alpha and an activation_beta")
    if name == "Affine":
        return g("Add", times(g, x, alpha), number_like(g, beta, x))
    return times(g, g("Tanh" if name == "ScaledTanh" else "Softplus", times(g, x, beta)), alpha)


def or_one(g: Builder, scale: Value) -> Value:
    return g("Where", g("Equal", scale, number_like(g, 0, scale)), number_like(g, 1, scale), scale)


def known_size(x: Value, axis: int) -> int | None:
    sizes = sizes_of(x)
    return size if sizes is not None and isinstance(size := sizes[axis], int) else None


def has_same_size(x: Value, other: Value, axis: int) -> bool:
    """Whether the graph shows that they are equally long in every run."""
    own, others = sizes_of(x), sizes_of(other)
    return own is not None and others is not None and own[axis] == others[axis]


def size_of(g: Builder, x: Value, axis: int) -> Value:
    """One size of `x`, as a list of one."""
    size = known_size(x, axis)
    return g("Shape", x, start=axis, end=axis + 1 or None) if size is None else g.constant(ints(size))


def with_rank(g: Builder, x: Value, usual: int) -> tuple[Value, int]:
    """`x` and its rank. Where that is not known it is taken to be `usual`, and any other fails when run."""
    sizes = sizes_of(x)
    return (g("Transpose", x, perm=tuple(range(usual))), usual) if sizes is None else (x, len(sizes))


def positions(g: Builder, count: Value) -> Value:
    """0, 1, ... up to the one entry of `count`."""
    return g("Range", np.int64(0), g("Reshape", count, ints()), np.int64(1))


def attributes_became_inputs(op: Operator, *, before: int, **dtypes: Any) -> None:
    """Register the upgrade that appends these old attributes, in order, to the inputs."""

    @op.upgrade(before=before)
    def _(g: Builder, *inputs: Value, output_count: int, **attributes: Any) -> tuple[Value, ...]:
        moved = [
            np.array(attributes.pop(n), dtype) if n in attributes else None for n, dtype in dtypes.items()
        ]
        return g.many(output_count, op.name, *inputs, *moved, domain=op.domain, **attributes)
