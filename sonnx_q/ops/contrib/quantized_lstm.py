"""DynamicQuantizeLSTM: an LSTM that quantizes its input, and its state at each step."""

from collections.abc import Sequence

import numpy as np

from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.composing import ints, plus, positions, size_of
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.contrib.narrow_weights import dynamic_quantize_matmul
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.requirements import refuse

_BACKWARDS = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}


def _one_direction(
    g: Builder, x: Value, operands: Sequence[Value | None], lengths: Value | None, size: int, backward: int
) -> tuple[Value, ...]:
    """The final h and c, and every h."""
    w, r, bias, h, c, w_scale, w_zero, r_scale, r_zero = operands
    if bias is not None:
        bias = g("Add", *g.many(2, "Split", bias, num_outputs=2))
    projected = dynamic_quantize_matmul(g, x, w, w_scale, w_zero, bias)
    zeros = g("ConstantOfShape", g("Concat", size_of(g, x, 1), ints(size), axis=0))
    steps = size_of(g, x, 0)
    running = g("Less", g("Reshape", positions(g, steps), ints(-1, 1, 1)), lengths or steps)

    def step(g: Builder, h: Value, c: Value, from_input: Value, runs: Value) -> list[Value]:
        gates = plus(g, dynamic_quantize_matmul(g, h, r, r_scale, r_zero), from_input)
        *sigmoids, candidate = g.many(4, "Split", gates, axis=1, num_outputs=4)
        entry, outlet, forget = (g("Sigmoid", gate) for gate in sigmoids)
        new_c = g("Add", g("Mul", forget, c), g("Mul", entry, g("Tanh", candidate)))
        new_h = g("Mul", outlet, g("Tanh", new_c))
        return [g("Where", runs, new, old) for new, old in ((new_h, h), (new_c, c), (new_h, zeros))]

    return g.many(
        3,
        "Scan",
        *(h or zeros, c or zeros, projected, running),
        body=g.subgraph(4, step),
        num_scan_inputs=2,
        scan_input_directions=[backward] * 2,
        scan_output_directions=[backward],
    )


@expansion("DynamicQuantizeLSTM", domain=DOMAIN)
def dynamic_quantize_lstm(
    g: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    h: Value | None,
    c: Value | None,
    peepholes: Value | None,
    *scales_and_zeros: Value,
    hidden_size: int,
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    input_forget: int = 0,
) -> tuple[Value, ...]:
    is_usual = tuple(activations) == ("Sigmoid", "Tanh", "Tanh") * (len(activations) // 3)
    refuse(P=peepholes, clip=clip, input_forget=input_forget, **{"another activation": not is_usual})
    lengths = lengths and g("Unsqueeze", g("Cast", lengths, to=7), ints(1))
    results = []
    for index, backward in enumerate(choice("direction", direction, _BACKWARDS)):
        own = [both and g("Gather", both, np.int64(index)) for both in (w, r, bias, h, c, *scales_and_zeros)]
        results.append(_one_direction(g, x, own, lengths, hidden_size, backward))
    last_h, last_c, y = (
        g("Concat", *(g("Unsqueeze", part, ints(axis)) for part in parts), axis=axis)
        for parts, axis in zip(zip(*results, strict=True), (0, 0, 1), strict=True)
    )
    return y, last_h, last_c
