"""DynamicQuantizeLSTM: an LSTM that quantizes its input, and its state at each step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import FLOAT32, DType
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.shapes import new_symbol, sizes_of
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.cells import parameters_of
from sonnx_q.ops.composing import activated, ints, known_size, plus, positions, size_of
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.contrib.narrow_weights import dynamic_quantize_matmul
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.requirements import require

_BACKWARDS = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}
_ZERO = np.float32(0)


class _Cell(NamedTuple):
    activations: Sequence[tuple[str, dict[str, Any]]]
    peepholes: Sequence[Value | None]
    clip: float | None
    input_forget: int

    def step(self, g: Builder, sums: Value, c: Value) -> tuple[Value, Value]:
        """The new h and c."""

        def gate(which: int, x: Value, peephole: Value | None = None, state: Value = c) -> Value:
            x = plus(g, x, peephole and g("Mul", peephole, state))
            if self.clip is not None:
                x = g("Clip", x, np.float32(-self.clip), np.float32(self.clip))
            return self._activated(g, which, x)

        input_gate, output_gate, forget, candidate = g.many(4, "Split", sums, axis=1, num_outputs=4)
        input_gate = gate(0, input_gate, self.peepholes[0])
        forget = (
            g("Sub", np.float32(1), input_gate) if self.input_forget else gate(0, forget, self.peepholes[2])
        )
        new_c = g("Add", g("Mul", forget, c), g("Mul", input_gate, gate(1, candidate)))
        return g("Mul", gate(0, output_gate, self.peepholes[1], new_c), self._activated(g, 2, new_c)), new_c

    def _activated(self, g: Builder, which: int, x: Value) -> Value:
        name, parameters = self.activations[which]
        return activated(g, name, x, **parameters)


def _reversed(g: Builder, lengths: Value | None, x: Value) -> Value:
    if lengths is None:
        return g("Slice", x, ints(-1), ints(np.iinfo(np.int64).min), ints(0), ints(-1))
    return g("ReverseSequence", x, lengths)


def _one_direction(
    g: Builder, x: Value, operands: Sequence[Any], lengths: Value | None, cell: _Cell
) -> tuple[Value, ...]:
    """Every h, and the final h and c. In the range of a step's h, a sequence that has ended is zeros."""
    w, r, bias, h, c, w_scale, w_zero, r_scale, r_zero = operands
    if bias is not None:
        bias = g("Add", *g.many(2, "Split", bias, num_outputs=2))
    projected = dynamic_quantize_matmul(g, x, w, w_scale, w_zero, bias)
    zeros = g("ConstantOfShape", g("Concat", size_of(g, x, 1), size_of(g, r, 0), axis=0))
    ends = g("Unsqueeze", lengths or size_of(g, x, 0), ints(1))
    running = g("Less", g("Reshape", positions(g, size_of(g, x, 0)), ints(-1, 1, 1)), ends)

    def step(g: Builder, h: Value, last_h: Value, c: Value, from_input: Value, runs: Value) -> list[Value]:
        new_h, new_c = cell.step(g, plus(g, dynamic_quantize_matmul(g, h, r, r_scale, r_zero), from_input), c)
        pairs = (new_h, zeros), (new_h, last_h), (new_c, c), (new_h, zeros)
        return [g("Where", runs, new, old) for new, old in pairs]

    _, last_h, last_c, y = g.many(
        4,
        "Scan",
        h or zeros,
        zeros,
        c or zeros,
        projected,
        running,
        body=g.subgraph(5, step),
        num_scan_inputs=2,
    )
    return y, last_h, g("Where", g("Greater", ends, ints(0)), last_c, _ZERO)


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
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> tuple[Value, Value, Value]:
    backwards = choice("direction", direction, _BACKWARDS)
    names = activations or ("Sigmoid", "Tanh", "Tanh") * len(backwards)
    if len(names) != 3 * len(backwards):
        raise InvalidModelError(f"there are {len(names)} activations; expected 3 for each direction")
    if len({hidden_size, known_size(r, 1)} - {None}) > 1:
        raise InvalidModelError(f"hidden_size is {hidden_size}, but R has {known_size(r, 1)} rows")
    functions = parameters_of(names, activation_alpha, activation_beta)
    if lengths is not None:
        lengths, steps = g("Cast", lengths, to=7), size_of(g, x, 0)
        fits = g("And", g("GreaterOrEqual", lengths, ints(0)), g("LessOrEqual", lengths, steps))
        lengths = require(g, lengths, fits, "sequence_lens must be from 0 to the number of steps")
        # Steps past the longest sequence have no part in the range of the input.
        is_used = g("Less", g("Reshape", positions(g, steps), ints(-1, 1, 1)), g("ReduceMax", lengths))
        x = g("Where", is_used, x, _ZERO)
    results = []
    for index, backward in enumerate(backwards):
        operands = w, r, bias, h, c, w_scale, w_zero, r_scale, r_zero, peepholes
        *own, peeps = (both and g("Gather", both, np.int64(index)) for both in operands)
        by_gate = g.many(3, "Split", peeps, num_outputs=3) if peeps else [None] * 3
        cell = _Cell(functions[3 * index : 3 * index + 3], by_gate, clip, input_forget)
        y, *last = _one_direction(g, _reversed(g, lengths, x) if backward else x, own, lengths, cell)
        results.append((_reversed(g, lengths, y) if backward else y, *last))
    y, last_h, last_c = (
        g("Concat", *(g("Unsqueeze", part, ints(axis)) for part in parts), axis=axis)
        for parts, axis in zip(zip(*results, strict=True), (1, 0, 0), strict=True)
    )
    return y, last_h, last_c


@dynamic_quantize_lstm.types
def _(*inputs: DType | None, **attributes: Any) -> list[DType | None]:
    return [FLOAT32] * 3


@dynamic_quantize_lstm.shapes
def _(node: ir.Node) -> None:
    (steps, batch, _), (directions, size, _) = (
        sizes if len(sizes := sizes_of(x) or ()) == 3 else [new_symbol() for _ in range(3)]
        for x in node.inputs[0:3:2]
    )
    state = [directions, batch, size]
    for output, shape in zip(node.outputs, ([steps, *state], state, state), strict=False):
        output.shape = ir.Shape(shape)
