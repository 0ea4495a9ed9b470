"""Operators: each is defined once, in its newest form, with its gradient and upgrades beside it."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError, InvalidModelError, SonnxError, UnsupportedError
from sonnx_q.formats.dtypes import FLOAT32, HALVES, Array, DType, is_float
from sonnx_q.graph.nodes import attributes_of
from sonnx_q.ops.traits import Moves, WeightAxes

Function = TypeVar("Function", bound=Callable[..., Any])
Gradient: TypeAlias = Array | dict[int, Array] | Callable[[], Array] | None
"""For one input: its gradient (by position, for a sequence), a function that gives it, or None."""
Gradients: TypeAlias = Sequence[Gradient]
TypeRule: TypeAlias = Callable[..., Sequence[DType | None]]
AxesRule: TypeAlias = Callable[[Mapping[str, Any]], WeightAxes]

INTERNAL = "sonnx_q"
"""The domain of the operators that no file holds."""
OUTPUT_COUNT = "output_count"
OPERATORS: dict[tuple[str, str], "Operator"] = {}


def check_attributes(given: Iterable[str], known: Collection[str]) -> None:
    if unknown := sorted(name for name in given if name not in known):
        expected = ", ".join(sorted(known)) or "none"
        raise UnsupportedError(f"unknown attribute {', '.join(unknown)}; expected {expected}")


class Form:
    """A function whose positional parameters are a node's inputs and whose keywords are its attributes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        keywords = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
        self.takes_output_count = keywords.pop(OUTPUT_COUNT, None) is not None
        self.required = {name for name, default in keywords.items() if default is inspect.Parameter.empty}
        self.defaults = {name: default for name, default in keywords.items() if name not in self.required}
        self._most_inputs = sum(
            math.inf if p.kind == p.VAR_POSITIONAL else p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters
        )
        self._operands = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD][1:]  # after a builder
        self._takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)

    def check(self, attributes: Mapping[str, Any]) -> None:
        if attributes and not self._takes_any:
            check_attributes(attributes, self.required | self.defaults.keys())
        if missing := self.required - attributes.keys():
            raise InvalidModelError(f"attribute {', '.join(sorted(missing))} is required")

    def check_input_count(self, count: int) -> None:
        if count > self._most_inputs:
            raise InvalidModelError(f"it has {count} inputs; expected at most {self._most_inputs}")

    def check_operands(self, inputs: Sequence[ir.Value | None]) -> None:
        """Those of an expansion, which says by its annotations which it cannot do without."""
        if len(inputs) >= self._most_inputs:
            raise InvalidModelError(f"it has {len(inputs)} inputs; expected at most {len(self._operands)}")
        for position, parameter in enumerate(self._operands):
            if parameter.annotation is ir.Value and (position >= len(inputs) or inputs[position] is None):
                raise InvalidModelError(f"input {position} ({parameter.name}) is required")

    def __call__(
        self, inputs: Sequence[Any], attributes: Mapping[str, Any], output_count: int
    ) -> Sequence[Any]:
        extra = {OUTPUT_COUNT: output_count} if self.takes_output_count else {}
        result = self.function(*inputs, **attributes, **extra)
        outputs = result if isinstance(result, tuple) else (result,)
        if len(outputs) < output_count:
            raise InvalidModelError(f"{output_count} outputs are asked for, but there are {len(outputs)}")
        return outputs[:output_count]


class Operator:
    """A definition on arrays or, if `expands`, a decomposition into other operators."""

    def __init__(
        self,
        domain: str,
        name: str,
        function: Callable[..., Any],
        *,
        expands: bool,
        widen: bool,
        random: bool,
        moves: Moves | None = None,
        weight_axes: AxesRule | None = None,
        makes_codes: bool = False,
    ) -> None:
        if (domain, name) in OPERATORS:
            raise ValueError(f"{domain}::{name} is defined twice")
        OPERATORS[domain, name] = self
        self.domain, self.name, self.form = domain, name, Form(function)
        self.definition = self.form
        self.expands, self.widen, self.random = expands, widen, random
        self.moves, self.weight_axes, self.makes_codes = moves, weight_axes, makes_codes
        self.gradient_rule: Callable[..., Gradients] | None = None
        self.type_rule: TypeRule | None = None
        self.shape_rule: Callable[[ir.Node], None] | None = None
        self.load_check: Callable[..., None] | None = None
        self.upgrades: dict[int, Form] = {}

    def gradient(self, rule: Function) -> Function:
        """Register `rule(dy, y, *inputs, **attributes) -> Gradients`, with every attribute given.

        If the definition returns a tuple, `dy` and `y` are tuples too, with None where there is no gradient.
        """
        self.gradient_rule = rule
        return rule

    def on_arrays(self, definition: Function) -> Function:
        """Give a composite a definition too. With a gradient rule, it then stays whole on the tape."""
        self.definition = Form(definition)
        return definition

    def types(self, rule: Function) -> Function:
        """Register `rule(*input_dtypes, **attributes) -> output dtypes`, where ONNX has no schema to ask."""
        self.type_rule = rule
        return rule

    def shapes(self, rule: Function) -> Function:
        """Register `rule(node)`, which corrects the shapes that ONNX's inference gave the node's outputs."""
        self.shape_rule = rule
        return rule

    def checks(self, rule: Function) -> Function:
        """Register `rule(*inputs, **attributes)`, which sees graph values at load and raises on a bad node.

        It is for mistakes that a native step would not notice, since it never calls the definition.
        """
        self.load_check = rule
        return rule

    def upgrade(self, *, before: int) -> Callable[[Function], Function]:
        """Register `rewrite(builder, *inputs, **old_attributes)`, which says an old form in the newest."""

        def register(rewrite: Function) -> Function:
            self.upgrades[before] = Form(rewrite)
            return rewrite

        return register

    def upgrade_for(self, opset: int) -> Form | None:
        return next((self.upgrades[before] for before in sorted(self.upgrades) if opset < before), None)

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        """The bare definition, for use inside other definitions."""
        return self.form.function(*inputs, **attributes)

    def compute(
        self, inputs: Sequence[Any], attributes: Mapping[str, Any], output_count: int = 1
    ) -> list[Any]:
        """Evaluate as a node does: IEEE special values without warnings, and failures as a `SonnxError`."""
        narrow = _half_type(inputs) if self.widen else None
        try:
            with np.errstate(all="ignore"):
                operands = [as_float32(x) for x in inputs] if self.widen else inputs
                outputs = [
                    np.asarray(y) if isinstance(y, np.generic) else y
                    for y in self.definition(operands, attributes, output_count)
                ]
                if narrow is None:
                    return outputs
                return [y.astype(narrow) if y is not None and y.dtype == FLOAT32 else y for y in outputs]
        except SonnxError:
            raise
        except (ValueError, LookupError, TypeError, ArithmeticError, AttributeError, MemoryError) as error:
            given = ", ".join(map(_summary, inputs))
            raise InputError(f"{self.name} cannot take ({given}): {error}") from error


def _half_type(inputs: Sequence[Any]) -> DType | None:
    first = next((x.dtype for x in inputs if isinstance(x, np.ndarray) and is_float(x.dtype)), None)
    return first if first is not None and first in HALVES else None


def as_float32(x: Any) -> Any:
    return x.astype(FLOAT32) if isinstance(x, np.ndarray) and x.dtype in HALVES else x


def _summary(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else type(x).__name__


def operator(
    name: str,
    *,
    domain: str = "",
    widen: bool = False,
    random: bool = False,
    moves: Moves | None = None,
    weight_axes: AxesRule | None = None,
    makes_codes: bool = False,
) -> Callable[[Callable[..., Any]], Operator]:
    """Define an operator on arrays. It returns one value, or a tuple of them.

    A sequence is a list of arrays, and an absent input or empty optional is None. A definition never writes
    to an input, but may return one or a view of one. The keyword `output_count` receives the node's.
    `widen` computes float16 and bfloat16 in float32, and rounds the results to the first float input's type.
    `random` keeps the operator from being folded. `moves` and `weight_axes` are explained in `traits`.
    `makes_codes` says that an integer result stands for floats, and so passes a gradient on.
    """
    return lambda function: Operator(
        domain,
        name,
        function,
        expands=False,
        widen=widen,
        random=random,
        moves=moves,
        weight_axes=weight_axes,
        makes_codes=makes_codes,
    )


def expansion(name: str, *, domain: str = "") -> Callable[[Callable[..., Any]], Operator]:
    """Define an operator as `rewrite(builder, *inputs, **attributes)`.

    Its parts give it types and gradients. The compiler keeps the node if it has a kernel for it, which then
    needs a rule for its types; otherwise it has the kernels of its parts.
    """
    return lambda function: Operator(domain, name, function, expands=True, widen=False, random=False)


def find(name: str, domain: str = "") -> Operator:
    if (domain, name) not in OPERATORS:
        raise UnsupportedError(f"unknown operator {domain}{'::' if domain else ''}{name}")
    return OPERATORS[domain, name]


def trained_whole() -> set[tuple[str, str]]:
    """The composites that training does not decompose, by domain and name."""
    return {key for key, op in OPERATORS.items() if op.expands and op.gradient_rule is not None}


def attributes(node: ir.Node) -> dict[str, Any]:
    """All of a node's attributes, with the defaults."""
    if "attributes" not in node.meta:
        node.meta["attributes"] = find(node.op_type, node.domain).form.defaults | attributes_of(node)
    return node.meta["attributes"]


def moves(node: ir.Node) -> Moves | None:
    """How a node moves the elements of its first input, if that is all it does."""
    op = OPERATORS.get((node.domain, node.op_type))
    return None if op is None else op.moves


def rearranges_or_casts(node: ir.Node) -> bool:
    """Whether a node may stand between a stored weight and its reader."""
    return moves(node) is Moves.REARRANGES or (node.domain, node.op_type) == ("", "Cast")


def weight_axes(node: ir.Node) -> WeightAxes | None:
    """Of a GEMM or convolution, in floats or in integers."""
    op = OPERATORS.get((node.domain, node.op_type))
    return None if op is None or op.weight_axes is None else op.weight_axes(attributes_of(node))
