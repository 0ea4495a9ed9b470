"""`effort="thorough"`: tune scales, gains and biases against the float model's outputs. The codes stay."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.eager.record import leads_to_a_parameter
from sonnx_q.eager.tape import differentiating
from sonnx_q.eager.tensor import Tensor, apply, call, constant
from sonnx_q.errors import UnsupportedError
from sonnx_q.finetune.fixed import formula_constants
from sonnx_q.formats.dtypes import FLOAT32, FLOATS, INT4, INT8, Array, numpy_type
from sonnx_q.formats.linear import dequantize
from sonnx_q.functional.losses import kl_divergence
from sonnx_q.graph.edit import graphs_of, stored_behind
from sonnx_q.graph.nodes import constant_of, dtype_of, operands
from sonnx_q.graph.shapes import fixed_shape
from sonnx_q.ops.registry import Gradients, Operator, operator
from sonnx_q.opt import Adam
from sonnx_q.passes.constants import Constants
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.gradients import DOMAIN, Differentiable, parameter
from sonnx_q.quantization.ptq.layers import WeightedNode, op_of
from sonnx_q.quantization.ptq.outputs import judged_among, logits_among, outputs_of
from sonnx_q.quantization.ptq.statistics import HELD_OUT
from sonnx_q.report.progress import Tracker

_logger = logging.getLogger("sonnx_q.quantize")

_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 2, 128, 512
_CHECKS, _MOST_FEEDS_HELD = 4, 8
_RATE = 0.004  # the length of the first steps, as a share of the relative error of rounding
_WARM_UP = 8  # steps
_READERS_OF_VECTORS = (
    "Add",
    "Mul",
    "Cast",
    "Gemm",
    "Conv",
    "ConvTranspose",
    "LayerNormalization",
    "RMSNormalization",
)


@operator("Rescaled", domain=DOMAIN)
def rescaled(codes: Array, scale: Array, *, axis: int, block_size: int) -> Array:
    """DequantizeLinear, with a gradient for the scale."""
    return dequantize(codes, scale, None, FLOAT32, axis=axis, block_size=block_size)


@rescaled.gradient
def _(dy: Array, y: Array, codes: Array, scale: Array, *, axis: int, block_size: int) -> Gradients:
    terms, axis = dy * codes.astype(FLOAT32), axis % codes.ndim
    if not block_size:
        return [None, terms.sum(tuple(i for i in range(codes.ndim) if i != axis or not scale.ndim))]
    if padding := -terms.shape[axis] % block_size:
        terms = np.pad(terms, [(0, padding * (i == axis)) for i in range(terms.ndim)])
    blocks = terms.reshape(math.prod(scale.shape[: axis + 1]), block_size, -1)
    return [None, np.einsum("ikj->ij", blocks).reshape(scale.shape)]


class _Student(Differentiable):
    """Each tuned constant is its first value times (1 + unit * a parameter)."""

    def __init__(self, model: ir.Model, widths: set[int]) -> None:
        super().__init__(model)
        self._units = dict(_tunable(self.graph, widths))
        self._arrays: dict[ir.Value, Tensor] = {}
        self.parameters = {x: parameter(np.zeros(fixed_shape(x) or (), FLOAT32)) for x in self._units}

    def constant(self, value: ir.Value) -> Tensor:
        if value not in self._arrays:
            array = super().constant(value).data
            is_codes = array.dtype == INT4 and all(x.op_type == "DequantizeLinear" for x in value.consumers())
            self._arrays[value] = constant(array.astype(INT8) if is_codes else array)  # which is quicker
        first = self._arrays[value]
        if value not in self.parameters:
            return first
        factor = self.parameters[value] * self._units[value] + 1
        return (factor * first.as_type(FLOAT32)).as_type(first.data.dtype)

    def compute(
        self, node: ir.Node, op: Operator, inputs: list[Any], attributes: Mapping[str, Any]
    ) -> Sequence[Tensor]:
        if op.name != "DequantizeLinear" or not leads_to_a_parameter(inputs[1]):
            return super().compute(node, op, inputs, attributes)
        placing = {"axis": attributes.get("axis", 1), "block_size": attributes.get("block_size", 0)}
        dtype = numpy_type(code) if (code := attributes.get("output_dtype")) else inputs[1].data.dtype
        return [apply(rescaled, inputs[:2], placing)[0].as_type(dtype)]


def _tunable(graph: ir.Graph, widths: set[int]) -> Iterator[tuple[ir.Value, float]]:
    """The float scales of weights, and vectors as wide as a layer. Each comes with the unit of its steps."""
    bits: dict[ir.Value | None, int] = {}
    for node in graph.all_nodes():
        codes, scale, zero_point = operands(node, 3)
        is_weight = op_of(node) == "DequantizeLinear" and codes.const_value is not None
        if is_weight and (zero_point is None or not np.any(constant_of(zero_point) != 0)):
            bits[stored_behind(scale, lambda x: x.op_type == "Cast")] = codes.const_value.dtype.bitwidth
    fixed, fewest = formula_constants(graph, Constants()), min(bits.values(), default=8)
    for x in (x for each in graphs_of(graph) for x in each.initializers.values()):
        if x.const_value is None or dtype_of(x) not in FLOATS or not x.uses():
            continue
        size, shape = x.const_value.size, x.const_value.shape.numpy()
        is_vector = size > 1 and size in widths and size in shape and x not in fixed
        if x in bits:  # one scale alone stands above the block scales of a whole weight
            yield x, _rounding_error(bits[x] if size > 1 else fewest)
        elif is_vector and all(node.op_type in _READERS_OF_VECTORS for node in x.consumers()):
            yield x, _rounding_error(fewest)


def _rounding_error(bits: int) -> float:
    """Relative, and roughly."""
    return 0.1 if bits <= 4 else 0.01


def tune(
    model: ir.Model, original: ir.Model, layers: Sequence[WeightedNode], data: Calibration, tracker: Tracker
) -> bool:
    """In place, if that brings the outputs nearer on the feeds that are held out. Says whether it did."""
    if len(data) < 2:
        _logger.warning("nothing is tuned, since that takes two feeds or more: one is held out")
        return False
    copy = model.clone()
    pairs = zip(graphs_of(copy.graph), graphs_of(model.graph), strict=True)
    own = {x: theirs.initializers[name] for graph, theirs in pairs for name, x in graph.initializers.items()}
    student = _Student(copy, {n for layer in layers for n in (layer.layout.channels, layer.layout.rows)})
    for number, outputs in enumerate(outputs_of(original, data, range(len(data)))):
        data.put(("teacher", number), 0, [{i: outputs[i] for i in judged_among(original.graph, outputs)}])
    try:
        best = _train(student, data, tracker)
    except UnsupportedError as error:
        _logger.warning("nothing is tuned, for want of gradients: %s", error)
        return False
    editor = Editor(model)
    for x, array in best.items():
        if x in own and not own[x].is_graph_output():
            editor.replace_constant(own[x], array)
    return bool(best)


def _train(student: _Student, data: Calibration, tracker: Tracker) -> dict[ir.Value, Array]:
    """The constants at the best check, or none if the start was best."""
    held = [*range(HELD_OUT - 1, len(data), HELD_OUT)][:_MOST_FEEDS_HELD] or [len(data) - 1]
    fitted = [number for number in range(len(data)) if number not in held]
    count = min(max(_EPOCHS * len(fitted), _FEWEST_STEPS), _MOST_STEPS)
    random = np.random.default_rng(0)
    order = np.concatenate([random.permutation(fitted) for _ in range(-(-count // len(fitted)))])[:count]

    def held_out_loss() -> float:
        losses = (_loss(student, data, number) for number in held)
        return float(np.mean([math.inf if loss is None else float(loss) for loss in losses]))

    first = least = held_out_loss()
    best: dict[ir.Value, Array] = {}
    if not 0 < first < math.inf:
        return best
    parameters, optimizer, rate = list(student.parameters.values()), Adam(_RATE), _RATE
    kept = [x.data.copy() for x in parameters]
    for part in tracker.track(np.array_split(np.arange(count), _CHECKS), "tuning", _CHECKS):
        means = [np.zeros_like(x) for x in kept]
        for step in part:
            optimizer.lr = rate * min((step + 1) / _WARM_UP, 1)
            loss = _loss(student, data, int(order[step]))
            if loss is not None and leads_to_a_parameter(loss) and math.isfinite(float(loss)):
                with differentiating():
                    optimizer(loss / first)
            for mean, x in zip(means, parameters, strict=True):
                mean += x.data / len(part)
        # Each step chases one feed. Their mean has less of that noise.
        last = _exchanged(parameters, means)
        found = held_out_loss()
        _logger.debug("step %d: held-out loss %.4g, from %.4g", part[-1] + 1, found, first)
        if found < least:
            least, kept, best = found, means, {x: student.constant(x).data for x in student.parameters}
            rate *= 2
        else:
            last, rate = kept, rate / 4
        _exchanged(parameters, last)
    return best


def _exchanged(parameters: Sequence[Tensor], arrays: Sequence[Array]) -> list[Array]:
    """Give the parameters copies of `arrays`, and return what they held."""
    before = [x.data for x in parameters]
    for x, array in zip(parameters, arrays, strict=True):
        x.data = array.copy()
    return before


def _loss(student: _Student, data: Calibration, number: int) -> Tensor | None:
    """KL divergence for logits, else the relative squared error. None if no output has its right shape."""
    outputs, [teacher] = student.forward(data, number), data.get(("teacher", number), 0)
    logits, terms = logits_among(student.graph, [y.data for y in outputs]), []
    with differentiating():
        for position, expected in teacher.items():
            y, expected = outputs[position].as_type(FLOAT32), expected.astype(FLOAT32, copy=False)
            if y.shape == expected.shape and position in logits:
                terms.append(kl_divergence(y, constant(expected)))
            elif y.shape == expected.shape and 0 < (size := float(np.vdot(expected, expected))) < math.inf:
                terms.append(call("ReduceSumSquare", y - constant(expected), keepdims=0) / size)
        return sum(terms[1:], terms[0]) if terms else None
