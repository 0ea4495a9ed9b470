"""Linear attention: the one recurrence that all its operators become, and ONNX's form of it."""

from typing import Any

import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import FLOAT32, DType
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.nodes import operands
from sonnx_q.graph.shapes import new_symbol, sizes_of
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.composing import cast_like, known_size, positions, size_of, times, widened
from sonnx_q.ops.registry import INTERNAL, expansion
from sonnx_q.ops.sizes import check_sizes, in_groups, reshaped, shape_from, ungrouped

_DECAYS_AND_CORRECTS = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


def repeated_heads(g: Builder, x: Value, count: Value) -> Value:
    """Each head of [batch, tokens, heads, size], as often as it takes to have `count`."""
    return g("Gather", x, g("Div", g("Mul", positions(g, count), size_of(g, x, 2)), count), axis=2)


@expansion("LinearRecurrence", domain=INTERNAL)
def linear_recurrence(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    scale: float = 0.0,
    output_count: int,
) -> tuple[Value, ...]:
    """For each token and value head:  S = exp(decay) S;  S += k (beta (v - k' S))';  y = scale q' S.

    All is float32. Query, key and value are [batch, tokens, heads, size], and S is [batch, heads, key size,
    value size]. `decay` has one entry for a head, or one for each row of S. Without `beta`, v is written as
    it is. The results are y, the last S and, if asked for, S after each token.
    """
    leading, heads, k_size, v_size = (
        g("Shape", query, end=2),
        *(size_of(g, x, axis) for x, axis in ((value, 2), (query, 3), (value, 3))),
    )
    state_shape = shape_from(g, size_of(g, query, 0), heads, k_size, v_size)
    state = (
        g("ConstantOfShape", state_shape) if past is None else g("Reshape", past, state_shape, allowzero=1)
    )
    readers = g("Max", heads, size_of(g, query, 2))
    by_token = {
        "q": reshaped(g, repeated_heads(g, query, readers), leading, heads, g("Div", readers, heads), k_size),
        "k": reshaped(g, repeated_heads(g, key, heads), leading, heads, 1, k_size),
        "v": reshaped(g, value, leading, heads, 1, v_size),
    }
    if decay is not None:
        by_token["decay"] = reshaped(g, g("Exp", decay), leading, heads, size_of(g, decay, 3), 1)
    if beta is not None:
        by_token["beta"] = reshaped(g, beta, leading, size_of(g, beta, 2), 1, 1)

    def step(g: Builder, state: Value, *slices: Value) -> list[Value]:
        token = dict(zip(by_token, slices, strict=True))
        key, written = token["k"], token["v"]
        if decay is not None:
            state = g("Mul", state, token["decay"])
        if beta is not None:
            written = g("Mul", token["beta"], g("Sub", written, g("MatMul", key, state)))
        state = g("Add", state, g("Mul", g("Transpose", key, perm=(0, 1, 3, 2)), written))
        return [state, g("MatMul", token["q"], state), *([g("Identity", state)] if output_count > 2 else [])]

    count, stacks = len(by_token), 1 + (output_count > 2)
    present, y, *states = g.many(
        1 + stacks,
        "Scan",
        state,
        *by_token.values(),
        body=g.subgraph(1 + count, step),
        num_scan_inputs=count,
        scan_input_axes=(1,) * count,
    )

    def by_batch(stack: Value, *sizes: Value) -> Value:
        """A Scan of no steps does not know its results' shapes."""
        tokens_first = reshaped(g, stack, size_of(g, query, 1), size_of(g, query, 0), *sizes)
        return g("Transpose", tokens_first, perm=(1, 0, *range(2, 2 + len(sizes))))

    y = by_batch(y, readers, v_size)
    y = times(g, y, scale) if scale else g("Div", y, g("Sqrt", cast_like(g, k_size, y)))
    return y, present, *(by_batch(each, heads, k_size, v_size) for each in states)


@linear_recurrence.types
def _(*inputs: DType | None, **options: Any) -> list[DType | None]:
    return [FLOAT32] * 3


@linear_recurrence.shapes
def _(node: ir.Node) -> None:
    query, _, value = (sizes_of(x) or [new_symbol() for _ in range(4)] for x in operands(node, 3))
    (batch, tokens, q_heads, k_size), (heads, v_size) = query, value[2:]
    readers = max(q_heads, heads) if isinstance(q_heads, int) and isinstance(heads, int) else new_symbol()
    state = [heads, k_size, v_size]
    shapes = [batch, tokens, readers, v_size], [batch, *state], [batch, tokens, *state]
    for output, shape in zip(node.outputs, shapes, strict=False):
        output.shape = ir.Shape(shape)


def recur(g: Builder, *inputs: Value | None, scale: float, count: int = 2) -> tuple[Value, ...]:
    """`linear_recurrence` of operands of any float type, which are checked."""
    query, key, value, past, decay, beta = inputs
    assert query is not None
    assert key is not None
    assert value is not None
    check_sizes("query", query, [None] * 4)
    batch, tokens, q_heads, k_size = (known_size(query, axis) for axis in range(4))
    check_sizes("key", key, (batch, tokens, None, k_size))
    check_sizes("value", value, (batch, tokens, None, None))
    k_heads, heads, v_size = known_size(key, 2), known_size(value, 2), known_size(value, 3)
    check_sizes("the past state", past, (batch, heads, k_size, v_size))
    if heads and ((k_heads and heads % k_heads) or (q_heads and heads % q_heads and q_heads % heads)):
        raise InvalidModelError(
            f"{q_heads} query, {k_heads} key and {heads} value heads do not form whole groups"
        )
    if decay is not None:
        check_sizes("decay", decay, (batch, tokens, heads, None if known_size(decay, -1) == 1 else k_size))
    if beta is not None:
        check_sizes("beta", beta, (batch, tokens, None if known_size(beta, -1) == 1 else heads))
    wide = [x and widened(g, x) for x in inputs]
    return g.many(count, "LinearRecurrence", *wide, domain=INTERNAL, scale=scale)


def gates_for(update_rule: str, decay: Value | None, beta: Value | None) -> list[Value | None]:
    """Those that the rule reads."""
    needed = choice("update_rule", update_rule, _DECAYS_AND_CORRECTS)
    for name, gate, is_needed in zip(("decay", "beta"), (decay, beta), needed, strict=True):
        if is_needed and gate is None:
            raise InvalidModelError(f"update_rule {update_rule!r} needs the input {name}")
    return [gate if is_needed else None for gate, is_needed in zip((decay, beta), needed, strict=True)]


@expansion("LinearAttention")
def linear_attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    output_count: int,
) -> tuple[Value | None, ...]:
    if gates_for(update_rule, decay, beta) != [decay, beta]:
        raise InvalidModelError(f"update_rule {update_rule!r} is given a decay or beta that it does not read")
    if kv_num_heads < 1 or q_num_heads % kv_num_heads or (v_num_heads and q_num_heads != kv_num_heads):
        raise InvalidModelError(
            "q_num_heads must be a multiple of kv_num_heads, and equal to it if there is a v_num_heads"
        )
    heads = v_num_heads or kv_num_heads
    y, *states = recur(
        g,
        in_groups(g, "query", query, q_num_heads),
        in_groups(g, "key", key, kv_num_heads),
        in_groups(g, "value", value, heads),
        past,
        decay and in_groups(g, "decay", decay, heads),
        beta,
        scale=scale,
        count=3 if output_count > 2 and g.replaced.outputs[2].name else 2,
    )
    results = [cast_like(g, ungrouped(g, y), query), *(cast_like(g, x, past or query) for x in states)]
    return *results, None
