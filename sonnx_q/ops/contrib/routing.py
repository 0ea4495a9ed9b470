"""Which experts a token goes to, and the share of each in its result."""

import numpy as np

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.composing import cast_like, ints, times, widened
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.sizes import check_sizes, in_groups, sliced, static_shape, ungrouped

_JITTER = 0.01  # Phi-3.5-MoE's, which ONNX Runtime has built in


def top_experts(g: Builder, logits: Value, k: int, count: int) -> tuple[Value, Value]:
    """The k largest logits and their experts. Of equals, ONNX Runtime takes the later, unlike TopK."""
    if not 1 <= k <= count:
        raise InvalidModelError(f"k is {k}; expected from 1 to the {count} experts")
    best, from_the_end = g.many(2, "TopK", sliced(g, logits, -1, -1, -count - 1, -1), ints(k))
    return best, g("Sub", ints(count - 1), from_the_end)


def sparse_mixer(g: Builder, logits: Value, best: Value, experts: Value, count: int) -> Value:
    """Each of two experts gets its softmax among those whose logits are close to its own, less the first."""
    logits, best = g("Unsqueeze", logits, ints(1)), g("Unsqueeze", best, ints(2))
    gaps = g("Sub", best, logits)
    is_far = g("Greater", gaps, times(g, g("Max", g("Abs", logits), best), 2 * _JITTER))
    is_first = g("Equal", g("Unsqueeze", sliced(g, experts, 1, 0, 1), ints(2)), np.arange(count))
    is_out = g("Or", is_far, g("And", is_first, np.array([[False], [True]])))
    terms = g("Exp", g("Where", is_out, np.float32(-np.inf), g("Neg", gaps)))
    return g("Reciprocal", g("ReduceSum", terms, ints(2), keepdims=0))


def _is_among_best(g: Builder, scores: Value, k: int, count: int) -> Value:
    chosen = g.many(2, "TopK", scores, ints(k))[1]
    matches = g("Equal", g("Unsqueeze", chosen, ints(2)), np.arange(count))
    return g("Greater", g("ReduceMax", cast_like(g, matches, scores), ints(1), keepdims=0), np.float32(0))


@expansion("MoEGroupRouter", domain=DOMAIN)
def group_router(
    g: Builder,
    x: Value,
    bias: Value,
    projection: Value | None = None,
    *,
    top_k: int,
    group_topk: int = 2,
    n_group: int = 1,
    router_sentinel: float = -10000.0,
    topk_group: int = 1,
) -> tuple[Value, Value, Value]:
    """DeepSeek-V3's: the best experts of the best groups, by sigmoids plus a bias that only chooses."""
    check_sizes("expert_bias", bias, (None,))
    [count], logits = static_shape("expert_bias", bias), widened(g, x)
    if projection is not None:
        logits = g("MatMul", logits, g("Transpose", widened(g, projection)))
    logits = g("Flatten", logits, axis=-1)
    check_sizes("the logits", logits, (None, count))
    if not (1 <= topk_group <= n_group and group_topk >= 1 and 1 <= top_k <= count // n_group * topk_group):
        raise InvalidModelError(
            f"{topk_group} of {n_group} groups of {count} experts do not give the top {top_k}"
        )
    shares = g("Sigmoid", logits)
    scores = allowed = g("Add", shares, bias)
    if topk_group < n_group:
        groups = in_groups(g, "the logits", scores, n_group)
        leaders = g.many(2, "TopK", groups, ints(min(group_topk, count // n_group)))[0]
        is_open = _is_among_best(g, g("ReduceSum", leaders, ints(2), keepdims=0), topk_group, n_group)
        allowed = ungrouped(g, g("Where", g("Unsqueeze", is_open, ints(2)), groups, np.float32(-np.inf)))
    logs = g("Log", g("Max", shares, np.float32(1e-20)))
    routed = g("Where", _is_among_best(g, allowed, top_k, count), logs, np.float32(router_sentinel))
    return cast_like(g, routed, x), scores, shares
