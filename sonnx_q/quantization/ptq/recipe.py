"""Check the options of `quantize`, and settle what they leave open."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, TypeAlias

from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import FLOAT32, UINT8, DType
from sonnx_q.formats.table import FORMATS, NumberFormat, number_format
from sonnx_q.quantization.ptq.grid import Grid
from sonnx_q.quantization.ptq.layers import WeightedNode
from sonnx_q.quantization.ptq.ranges import RANGES
from sonnx_q.quantization.ptq.targets import TARGETS, Target

_STEPS = {
    "smoothing": ("awq", "smoothquant"),
    "rounding": ("rtn", "gptq"),
    "bias": ("bias_correction",),
    "ranges": tuple(RANGES),
}
STEPS = tuple(name for names in _STEPS.values() for name in names)
EFFORTS = ("quick", "normal", "thorough")
_BEST_FOR_INTEGERS = "smoothquant+gptq+bias_correction+minmax"
_BEST_FOR_FLOATS = "gptq+bias_correction+minmax"
_BEST_FOR_WEIGHTS = "awq+gptq+bias_correction"


@dataclass(frozen=True)
class Recipe:
    format: NumberFormat
    block_size: int
    activations: bool
    target_name: str | None
    smoothing: str | None = None
    rounding: str = "rtn"
    bias: str | None = None
    ranges: str | None = None
    dynamic: bool = False
    """Whether each run quantizes the inputs of int8 layers by their range. `activations` is then False."""
    effort: str = "normal"

    @property
    def target(self) -> Target:
        return TARGETS[self.target_name]

    @property
    def static_activations(self) -> bool:
        """Whether activations have scales from calibration. Blocked ones are worked out in each run."""
        return self.activations and not self.block_size

    @property
    def is_integer(self) -> bool:
        """Whether runtimes will compute in integers."""
        return self.activations and self.format.has_integer_kernels

    @property
    def activation_type(self) -> DType:
        return UINT8 if self.is_integer and not self.target.symmetric else self.format.element

    @property
    def steps(self) -> set[str]:
        return set(filter(None, (self.smoothing, self.rounding, self.bias, self.ranges)))

    def plain(self) -> "Recipe":
        """What every step has to beat."""
        ranges = self.ranges and "minmax"
        return replace(self, smoothing=None, rounding="rtn", bias=None, ranges=ranges, effort="quick")

    def suits(self, layer: WeightedNode) -> bool:
        """Whether the target takes the layer's weight in blocks of this size, if there are blocks."""
        if not self.block_size:
            return True
        k, target = layer.layout.shape[layer.layout.k_axis], self.target
        fits = k > 1 if target.ragged_blocks else k % self.block_size == 0  # or a scale for each weight
        return fits and (target.blocked_ops is None or layer.node.op_type in target.blocked_ops)

    def in_8_bits(self) -> "Recipe":
        return (
            replace(self, format=FORMATS["int8"], block_size=0, activations=False)
            if self.block_size
            else self
        )

    def in_4_bits(self, layers: Iterable[WeightedNode]) -> "Recipe":
        """Or in 8, for layers that blocks do not suit."""
        row = FORMATS["int4"]
        as_int4 = replace(
            self, format=row, block_size=_block_size(row, None, self.target_name), activations=False
        )
        narrow = self if self.block_size else as_int4
        return narrow if all(map(narrow.suits, layers)) else self.in_8_bits()

    def grid(self, dtype: DType) -> Grid:
        is_free = not self.target.symmetric
        has_float32_blocks = bool(self.block_size) and self.format.scale_dtype is None and dtype == FLOAT32
        return Grid(
            self.format, self.block_size, dtype, is_free, halves_scales=is_free and has_float32_blocks
        )

    def opset(self, has_halves: bool) -> int:
        return max(self.format.lowest_opset, 19 if has_halves else 0)


Plan: TypeAlias = Mapping[str, Recipe]
"""For each layer to quantize, by name: the recipe that gives its format, and says if its input is narrow."""


def choose_recipe(
    scheme: str,
    calibrated: bool,
    algorithm: str | None,
    activations: bool | str | None,
    block_size: int | None,
    target: str | None,
    effort: str,
) -> Recipe:
    if effort not in EFFORTS:
        raise InputError(f"unknown effort {effort!r}; expected one of {', '.join(EFFORTS)}")
    if effort == "thorough" and not calibrated:
        raise InputError("effort 'thorough' needs `calibration`, an iterable of feeds, to tune on")
    row = number_format(str(scheme))
    if target not in list(TARGETS):
        raise InputError(f"unknown target {target!r}; expected one of {', '.join(filter(None, TARGETS))}")
    accepts, dynamic = TARGETS[target], _is_dynamic(activations, scheme, target)
    activations = not row.block_size if activations is None else bool(activations) and not dynamic
    if scheme not in accepts.weights:
        raise UnsupportedError(f"{target} cannot run {scheme}; it takes {', '.join(accepts.weights)}")
    if activations and scheme not in accepts.activations:
        raise UnsupportedError(f"{target} takes {scheme} for weights only; leave `activations` out")
    static = activations and not row.block_size
    if not calibrated and (static or (activations and row.two_level)):
        raise InputError(
            f"{scheme} activations need `calibration`, an iterable of feeds, to find their ranges; "
            "`activations=False` quantizes the weights alone"
            + ', and "dynamic" finds them in each run'
            * row.has_integer_kernels
        )
    if algorithm is None:
        for_activations = _BEST_FOR_INTEGERS if row.has_integer_kernels else _BEST_FOR_FLOATS
        algorithm = (for_activations if static else _BEST_FOR_WEIGHTS) if calibrated else "rtn"
        if effort == "quick":
            algorithm = algorithm.replace("gptq+bias_correction", "rtn")
    steps = _parsed(algorithm)
    if not calibrated and (needy := [name for name in steps.values() if name != "rtn"]):
        raise InputError(f"{needy[0]} needs `calibration`, an iterable of feeds")
    if static:
        steps.setdefault("ranges", "minmax")
    elif "ranges" in steps:
        raise InputError(f"{steps['ranges']} finds the ranges of int8 or fp8 activations, and there are none")
    size = _block_size(row, block_size, target)
    return Recipe(row, size, activations, target, dynamic=dynamic, effort=effort, **steps)


def _is_dynamic(activations: bool | str | None, scheme: str, target: str | None) -> bool:
    if not isinstance(activations, str):
        return False
    if activations != "dynamic":
        raise InputError(f"activations is {activations!r}; expected True, False or 'dynamic'")
    if scheme != "int8":
        raise InputError(f"only int8 has a dynamic form, and {scheme} has not")
    if not TARGETS[target].dynamic_ops:
        raise UnsupportedError(f"{target} has no DynamicQuantizeLinear; give `calibration` instead")
    return True


def _parsed(algorithm: str) -> dict[str, str]:
    steps: dict[str, str] = {}
    for name in str(algorithm).split("+"):
        step = next((step for step, names in _STEPS.items() if name in names), None)
        if step is None:
            choices = ", ".join(STEPS)
            raise InputError(f"unknown algorithm {name!r}; expected some of {choices}, joined by '+'")
        if steps.setdefault(step, name) != name:
            raise InputError(f"{steps[step]} and {name} do the same job; choose one")
    return steps


def _block_size(row: NumberFormat, asked: int | None, target: str | None) -> int:
    allowed = TARGETS[target].block_sizes.get(row.name)
    if asked is None:
        return allowed[0] if allowed else row.block_size
    if not row.block_size:
        raise InputError(f"{row.name} has a scale for each channel, and takes no block_size")
    if not isinstance(asked, Integral) or asked < 2:
        raise InputError(f"block_size is {asked!r}; expected an integer of at least 2")
    if allowed and asked not in allowed:
        raise UnsupportedError(f"{target} takes {row.name} in blocks of {sorted(allowed)}, not {asked}")
    return int(asked)


def check_limits(max_error: Any, max_size: Any, calibrated: bool) -> None:
    if max_error is not None and not (isinstance(max_error, Real) and float(max_error) >= 0):
        raise InputError(f"max_error is {max_error!r}; expected a relative error of at least 0, such as 0.05")
    if max_error is not None and not calibrated:
        raise InputError("max_error needs `calibration`, an iterable of feeds, to measure the error on")
    if max_size is not None and not (isinstance(max_size, Real) and 1 < float(max_size) < float("inf")):
        raise InputError(f"max_size is {max_size!r}; expected a number of bytes, such as 92_000_000")
