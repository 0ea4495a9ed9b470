"""Chains of elementwise nodes, quantization among them, as one pass over memory."""

import math
from collections.abc import Container
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, Order, lowering
from sonnx_q.compiler.rules.activations import activation_of
from sonnx_q.compiler.rules.types import BOOL, CODES, INT32, INT64, WHOLE, WIDENING
from sonnx_q.compiler.step import Operand, Step
from sonnx_q.formats.dtypes import E8M0, FLOAT32, FLOATS, HALVES, Array, DType, is_integer, numpy_type
from sonnx_q.formats.linear import spread
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import may_broadcast, sizes_of, surely_covers
from sonnx_q.kernels import elementwise as kernels
from sonnx_q.kernels.rows import BYTE_RANGE
from sonnx_q.ops.quantize import check_zero_point_shape
from sonnx_q.ops.registry import attributes
from sonnx_q.passes.analysis import Analysis

_UNARY = {
    name: name.lower()
    for name in (
        "Abs",
        "Atan",
        "Cos",
        "Erf",
        "Exp",
        "Floor",
        "Log",
        "Neg",
        "Reciprocal",
        "Round",
        "Sigmoid",
        "Sin",
        "Sqrt",
        "Tanh",
    )
}
_FOLDS = {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Max", "Min")} | {
    "Sum": "add",
    "And": "min",
    "Or": "max",
}
_TESTS = {
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Equal": "equal",
    "Greater": "less",
    "GreaterOrEqual": "less_equal",
}
_ON_INTEGERS = {"Cast": "copy", "Neg": "neg", "Abs": "abs", "Where": "select"}
_OTHERS = {
    "Ceil",
    "Celu",
    "Clip",
    "Elu",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "IsNaN",
    "LeakyRelu",
    "Mish",
    "Not",
    "PRelu",
    "Pow",
    "Relu",
    "Selu",
    "Shrink",
    "Sign",
    "Softplus",
    "Softsign",
    "Swish",
    "ThresholdedRelu",
    "Where",
    "Xor",
}
ELEMENTWISE = (*_UNARY, *_FOLDS, *_TESTS, *_OTHERS, "Cast")
_MOST_NODES = 8  # a chain that exceeds the kernel's limits is tried again with fewer


class Chain:
    """Compiles the nodes that end in `root`. Inputs are numbered -1, -2, ... until their count is known.

    `nodes` is how many others may join it, or else exactly which do.
    """

    def __init__(self, analysis: Lowering, root: ir.Node, nodes: int | Container[ir.Node]) -> None:
        self._analysis, self._root = analysis, root
        self._nodes_left = nodes if isinstance(nodes, int) else 0
        self._members = None if isinstance(nodes, int) else nodes
        self._inputs: list[Operand] = []
        self._operations: list[tuple[str, tuple[int, ...]]] = []
        self._known: dict[Any, int] = {}
        self._helpers: list[Step] = []
        self._for_fallback: list[Operand] = []
        self._compute(root)

    def program(self) -> tuple[list[Operand], list[kernels.Instruction]]:
        """Inputs are numbered first, then the result of each instruction."""
        count = len(self._inputs)
        return self._inputs, [
            kernels.Instruction(name, tuple(-x - 1 if x < 0 else x + count for x in xs))
            for name, xs in self._operations
        ]

    def steps(self) -> list[Step] | None:
        (inputs, program), y = self.program(), self._root.outputs[0]
        if len(inputs) > kernels.MOST_INPUTS or len(program) > kernels.MOST_INSTRUCTIONS:
            return None
        kernel = kernels.chain(len(inputs), program, dtype_of(y) or FLOAT32)
        return [*self._helpers, Step(kernel, [*inputs, *self._for_fallback], [y])]

    def _input(self, operand: Operand) -> int:
        self._inputs.append(operand)
        return -len(self._inputs)

    def _number(self, number: float) -> int:
        return self._input(np.array(number, FLOAT32))

    def _do(self, name: str, *xs: int) -> int:
        self._operations.append((name, xs))
        return len(self._operations) - 1

    def _rounded(self, x: int, dtype: DType | None) -> int:
        return self._do(f"round_{dtype}", x) if dtype in set(HALVES) else x

    def _value(self, value: ir.Value) -> int:
        if value not in self._known:
            node = self._analysis.node_of(value)
            if node is not None and self._joins(node, value):
                self._nodes_left -= 1
                self._known[value] = self._rounded(self._compute(node), dtype_of(value))
            else:
                self._known[value] = self._input(value)
        return self._known[value]

    def _joins(self, node: ir.Node, value: ir.Value) -> bool:
        analysis = self._analysis
        if self._members is not None:
            return node in self._members
        if (
            self._nodes_left <= 0
            or analysis.is_constant(value)
            or dtype_of(value) in CODES
            or not fits_chain(analysis, node)
        ):
            return False
        # Reading bytes again is cheaper than reading their floats.
        if analysis.reader_count(value) > 1 and node.op_type != "DequantizeLinear":
            return False
        return not may_broadcast(value, self._root.outputs[0]) and not analysis.fused_steps(node)

    def _compute(self, node: ir.Node) -> int:
        do, number, op_type, attrs = self._do, self._number, node.op_type, attributes(node)
        if found := activation_of(self._analysis, node.outputs[0]):
            bounds = (found.low, found.high) if found.name == "clip" else ()
            return do(found.name, self._value(found.x), *map(number, bounds))
        if op_type == "QuantizeLinear":
            return self._quantize(node)
        first, second, third = operands(node, 3)
        if op_type == "Pow" and (power := self._analysis.scalar(second, first)) in (2, 3):
            return reduce(lambda a, b: do("mul", a, b), [self._value(first)] * int(power))
        x = self._value(first)
        match op_type:
            case "DequantizeLinear":
                scale, zero = self._parameter(node, second, first), self._zero_point(node)
                return do("mul", x, scale) if zero is None else do("dequantize", x, scale, zero)
            case "Cast":
                return x
            case "Clip":
                low = self._value(second) if second else number(-math.inf)
                return do("clip", x, low, self._value(third) if third else number(math.inf))
            case "LeakyRelu" | "PRelu":
                return do("prelu", x, self._value(second) if second else number(attrs["alpha"]))
            case "Elu" | "Selu" | "Celu":
                alpha, zero = number(attrs["alpha"]), number(0)
                below = do("mul", do("expm1", do("div", x, alpha) if op_type == "Celu" else x), alpha)
                y = do("select", do("less", x, zero), below, x)
                return do("mul", y, number(attrs["gamma"])) if op_type == "Selu" else y
            case "ThresholdedRelu":
                return do("select", do("less", number(attrs["alpha"]), x), x, number(0))
            case "Shrink":
                bias, edge = number(attrs["bias"]), attrs["lambd"]
                above = do("select", do("less", number(edge), x), do("sub", x, bias), number(0))
                return do("select", do("less", x, number(-edge)), do("add", x, bias), above)
            case "Softsign":
                return do("div", x, do("add", do("abs", x), number(1)))
            case "Ceil":
                return do("neg", do("floor", do("neg", x)))
            case "Sign":
                zero = number(0)
                return do("select", do("equal", x, x), do("sub", do("less", zero, x), do("less", x, zero)), x)
            case "Xor":
                return do("abs", do("sub", x, self._value(second)))
            case "HardSigmoid":
                line = do("add", do("mul", x, number(attrs["alpha"])), number(attrs["beta"]))
                return do("clip", line, number(0), number(1))
            case "Swish":
                return do("mul", x, do("sigmoid", do("mul", x, number(attrs["alpha"]))))
            case "Softplus":
                return self._softplus(x)
            case "Mish":
                return do("mul", do("tanh", self._softplus(x)), x)
            case "IsNaN":
                return do("equal", do("equal", x, x), number(0))
            case "Not":
                return do("equal", x, number(0))
        rest = [self._value(value) for value in node.inputs[1:] if value is not None]
        if op_type in _FOLDS:
            return reduce(lambda a, b: do(_FOLDS[op_type], a, b), rest, x) if rest else do("copy", x)
        name = (_UNARY | _TESTS | {"Pow": "pow", "Where": "select"})[op_type]
        return do(name, *rest, x) if op_type.startswith("Greater") else do(name, x, *rest)

    def _softplus(self, x: int) -> int:
        """log1p(e) is log(u) + (e - (u - 1)) / u, where u is 1 + e as it was rounded."""
        do, one = self._do, self._number(1)
        small = do("exp", do("neg", do("abs", x)))
        u = do("add", small, one)
        log1p = do("add", do("log", u), do("div", do("sub", small, do("sub", u, one)), u))
        return do("add", do("max", x, self._number(0)), log1p)

    def _quantize(self, node: ir.Node) -> int:
        x, scale = operands(node, 2)
        code = attributes(node)["precision"]
        precision = numpy_type(code) if code else dtype_of(scale)
        operand, divisor = self._value(x), self._parameter(node, scale, x)
        if (zero := self._zero_point(node)) is not None and precision not in set(HALVES):
            return self._do("quantize", operand, divisor, zero)
        quotient = self._do("div", self._rounded(operand, precision), self._rounded(divisor, precision))
        quotient = self._rounded(quotient, precision)
        return quotient if zero is None else self._do("add", self._do("round", quotient), zero)

    def _zero_point(self, node: ir.Node) -> int | None:
        x, scale, zero_point = operands(node, 3)
        if zero_point is not None and not _surely_alike(sizes_of(scale), sizes_of(zero_point)):
            checked, note = ir.Value(), "only the run can tell whether the zero point has the scale's shape"
            self._helpers.append(Step(None, [zero_point, scale], [checked], (node, _checked), note=note))
            self._for_fallback.append(checked)
        return None if _is_zero(self._analysis, zero_point) else self._parameter(node, zero_point, x)

    def _parameter(self, node: ir.Node, parameter: ir.Value, x: ir.Value) -> int:
        """A scale or zero point, so that it broadcasts against `x`."""
        layout = {name: attributes(node)[name] for name in ("axis", "block_size")}
        own, sizes = sizes_of(parameter), sizes_of(x) or ()
        if own == ():
            return self._value(parameter)
        if self._analysis.is_constant(parameter) and not layout["block_size"]:
            axis = layout["axis"]
            if own == (1,) or (-len(sizes) <= axis < len(sizes) and own == (sizes[axis],)):
                return self._input(spread(self._analysis.array(parameter), sizes, axis, 0))  # type: ignore[arg-type]

        laid_out, fallback = ir.Value(), (node, lambda entries, data: spread(entries, data.shape, **layout))
        self._helpers.append(Step(kernels.spread(**layout), [parameter, x], [laid_out], fallback))
        self._for_fallback.append(parameter)
        return self._input(laid_out)


def _checked(zero_point: Array, scale: Array) -> Array:
    check_zero_point_shape(zero_point, scale)
    return zero_point


def _is_zero(analysis: Analysis, value: ir.Value | None) -> bool:
    return value is None or (analysis.is_constant(value) and not analysis.array(value).astype(FLOAT32).any())


def fits_chain(analysis: Analysis, node: ir.Node) -> bool:
    """Whether float32 arithmetic gives this node's result."""
    op_type, dtypes = node.op_type, [dtype_of(x) for x in node.inputs if x is not None]
    if node.domain or not dtypes or (result := dtype_of(node.outputs[0])) is None:
        return False
    if op_type == "Cast":
        return dtypes[0] in WIDENING and result in {*FLOATS, BOOL}
    if op_type in ("QuantizeLinear", "DequantizeLinear"):
        zero_point = operands(node, 3)[2]
        if dtypes[1] not in {*FLOATS, E8M0}:
            return False
        if op_type == "DequantizeLinear":
            return dtypes[0] in WIDENING and result in FLOATS
        attrs = attributes(node)
        plain = is_integer(result) or (attrs["saturate"] and _is_zero(analysis, zero_point))
        wide = not attrs["precision"] or numpy_type(attrs["precision"]) in FLOATS
        return dtypes[0] in FLOATS and result in CODES and bool(plain) and wide
    if op_type == "Pow" and analysis.scalar(node.inputs[1], node.inputs[0]) in (2, 3):
        dtypes.pop()
    if op_type == "PRelu" and not surely_covers(*operands(node, 2)):
        return False
    if op_type == "Gelu" and not activation_of(analysis, node.outputs[0]):
        return False
    if op_type == "Clip" and any(x is not None and sizes_of(x) != () for x in node.inputs[1:]):
        return False
    known_type = op_type in _UNARY or op_type in _FOLDS or op_type in _TESTS or op_type in _OTHERS
    return known_type and all(dtype in FLOATS or dtype == BOOL for dtype in dtypes)


def _surely_alike(a: tuple[Any, ...] | None, b: tuple[Any, ...] | None) -> bool:
    return a is not None and (a == b or {a, b} <= {(), (1,)})


@lowering(*ELEMENTWISE, "QuantizeLinear", "DequantizeLinear", order=Order.CHAIN)
def _chain(analysis: Lowering, node: ir.Node) -> list[Step] | None:
    chains = (Chain(analysis, node, nodes).steps() for nodes in range(_MOST_NODES, -1, -2))
    return next(filter(None, chains), None) if fits_chain(analysis, node) else None


@lowering(*_FOLDS, *_TESTS, *_ON_INTEGERS, order=Order.CHAIN)
def _on_integers(analysis: Lowering, node: ir.Node) -> Step | None:
    op_type, inputs, result = node.op_type, list(node.inputs), dtype_of(node.outputs[0])
    dtypes = [dtype_of(x) for x in inputs]
    if op_type == "Cast":
        fits = (dtypes[0] in WHOLE and result in {*WHOLE, FLOAT32}) or (
            dtypes[0] == FLOAT32 and result in {INT32, INT64}
        )
    else:
        fits = all(dtype in WHOLE for dtype in dtypes) and (op_type not in _FOLDS or len(inputs) == 2)
    name = (_FOLDS | _TESTS | _ON_INTEGERS).get(op_type)
    if not fits or name is None or result is None:
        return None
    ordered = inputs[::-1] if op_type.startswith("Greater") else inputs
    return Step(kernels.on_integers(name, result), ordered, node.outputs)


@lowering("DynamicQuantizeLinear")
def _dynamic_quantization(analysis: Lowering, node: ir.Node) -> list[Step] | None:
    if len(node.outputs) != 3:
        return None
    x, (y, *parameters) = node.inputs[0], node.outputs
    return [Step(BYTE_RANGE, [x], parameters), Step(kernels.quantize(np.uint8, True), [x, *parameters], [y])]
