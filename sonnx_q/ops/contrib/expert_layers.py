"""How MoE and QMoE store the layers of their experts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from sonnx_q.errors import InvalidModelError, UnsupportedError
from sonnx_q.formats.dtypes import E4M3, UINT8, is_float
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.graph.shapes import rank_of
from sonnx_q.ops.arguments import check_choice
from sonnx_q.ops.composing import ints, known_size, widened
from sonnx_q.ops.registry import INTERNAL
from sonnx_q.ops.sizes import check_sizes, sliced, static_shape

FP4_BLOCKS = {"fp4": 32, "wfp4afp8": 32, "nvfp4": 16}
_Shape: TypeAlias = tuple[int, int, int]


@dataclass
class Layer:
    """One of the layers fc1, fc2 and fc3 of all experts. `layout` has attributes of GroupedMatMul."""

    name: str
    weights: Value
    bias: Value | None
    bits: int = 0
    scales: Value | None = None
    zero_points: Value | None = None
    global_scales: Value | None = None
    shape: _Shape = (0, 0, 0)
    """Experts, N and K."""
    layout: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        floats = {"experts_weights": None if self.bits else self.weights, "scales": self.scales}
        for name, x in floats.items():
            if (dtype := dtype_of(x)) is not None and not is_float(dtype):
                raise InvalidModelError(f"{self.name}_{name} is {dtype}; expected floats")
        if self.zero_points is not None and dtype_of(self.zero_points) != UINT8:
            raise InvalidModelError(
                f"{self.name}_zero_points is {dtype_of(self.zero_points)}; expected uint8"
            )

    @property
    def stored(self) -> tuple[int, ...]:
        check_sizes(f"{self.name}_experts_weights", self.weights, [None] * 3)
        return static_shape(f"{self.name}_experts_weights", self.weights)

    def width(self, elements: int) -> int:
        """What a row of so many takes along the last axis."""
        return -(-elements * self.bits // 8) if self.bits else elements

    def __call__(
        self, g: Builder, x: Value, experts: Value, shares: Value | None = None, rows: Sequence[int] = ()
    ) -> Value:
        count, n, k = self.shape
        check_sizes(f"{self.name}_experts_bias", self.bias, (count, n))
        bias = self.bias and widened(g, sliced(g, self.bias, 1, *rows) if rows else self.bias)
        stacks = self.weights, self.scales, self.zero_points, self.global_scales
        options: dict[str, Any] = self.layout | {
            "N": n,
            "K": k,
            "bits": self.bits,
            "outputs": rows or (0, n, 1),
        }
        return g("GroupedMatMul", x, experts, bias, shares, *stacks, domain=INTERNAL, **options)


def find_shapes(x: Value, layers: Sequence[Layer], hidden: int, fusion: int) -> None:
    down = layers[1]
    count, *matrix = down.stored
    hidden = known_size(x, -1) or hidden
    inner = math.prod(matrix) * 8 // (down.bits or 8) // hidden
    shapes = [(count, inner * (2 if fusion else 1), hidden), (count, hidden, inner), (count, inner, hidden)]
    for layer, shape in zip(layers, shapes, strict=False):
        layer.shape = shape


def read_by_rows(g: Builder, layer: Layer) -> None:
    """Older files declare [experts, K, N] for the same bytes."""
    count, n, k = layer.shape
    rows = count, n, layer.width(k)
    if layer.stored != rows and layer.stored == (count, k, layer.width(n)):
        layer.weights = g("Reshape", layer.weights, ints(*rows))
    check_sizes(f"{layer.name}_experts_weights", layer.weights, rows)


def _with_scales(g: Builder, layer: Layer, block: tuple[int, int]) -> None:
    count, n, k = layer.shape
    blocks = count, -(-n // block[0]), -(-k // block[1])
    if layer.scales is None:
        raise InvalidModelError(f"{layer.name}_scales is missing")
    if rank_of(layer.scales) == 2 and blocks[2] == 1:
        layer.scales = g("Unsqueeze", layer.scales, ints(2))
    check_sizes(f"{layer.name}_scales", layer.scales, blocks)
    static_shape(f"{layer.name}_scales", layer.scales)
    layer.layout["block"] = block


def _with_global_scales(layer: Layer) -> None:
    if layer.global_scales is None:
        raise InvalidModelError(f"this quant_type needs a global scale for {layer.name}")
    check_sizes(f"{layer.name}_global_scale", layer.global_scales, layer.shape[:1])


def _read_integers(g: Builder, layer: Layer, block_size: int) -> None:
    count, n, k = layer.shape
    read_by_rows(g, layer)
    _with_scales(g, layer, (1, block_size if block_size and rank_of(layer.scales) == 3 else k))
    by_block = count, n, layer.width(-(-k // layer.layout["block"][1]))
    is_by_channel = layer.layout["block"][1] >= k and rank_of(layer.zero_points) == 2
    check_sizes(
        f"{layer.name}_zero_points", layer.zero_points, (count, layer.width(n)) if is_by_channel else by_block
    )
    layer.global_scales = None


def _read_fp8(g: Builder, layer: Layer, block_size: int) -> None:
    check_sizes(f"{layer.name}_experts_weights", layer.weights, layer.shape)
    if block_size > 0:
        _with_scales(g, layer, (block_size, block_size))
        layer.global_scales = None
    else:
        _with_global_scales(layer)
        layer.scales, layer.layout["block"] = None, layer.shape[1:]


def _read_fp4(g: Builder, layer: Layer, block_size: int, is_packed_along_n: bool) -> None:
    count, n, k = layer.shape
    if is_packed_along_n:
        check_sizes(f"{layer.name}_experts_weights", layer.weights, (count, k, layer.width(n)))
    else:
        read_by_rows(g, layer)
    _with_scales(g, layer, (1, block_size))
    _with_global_scales(layer)
    layer.layout |= {"e2m1": 1, "packed_along_n": int(is_packed_along_n)}


def read_quantized(
    g: Builder, x: Value, layers: Sequence[Layer], fusion: int, kind: str, block_size: int, prepacked: int
) -> None:
    check_choice("weights_prepacked", prepacked, (-1, 0, 1))
    if block_size < 0 and kind != "fp8":
        raise InvalidModelError(f"block_size is {block_size}; expected no negative number")
    for layer in layers:
        if dtype_of(layer.weights) != (expected := E4M3 if kind == "fp8" else UINT8):
            raise InvalidModelError(
                f"{layer.name}_experts_weights is {dtype_of(layer.weights)}; expected {expected}"
            )
        if kind != "int" and layer.zero_points is not None:
            raise InvalidModelError(f"quant_type {kind!r} has no zero points")
        check_choice("expert_weight_bits", layer.bits, (2, 3, 4, 8))
        layer.bits = layer.bits if kind == "int" else 0 if kind == "fp8" else 4
    down = layers[1]
    find_shapes(
        x, layers, (down.scales and kind != "fp8" and known_size(down.scales, 1)) or down.stored[1], fusion
    )
    # -1 is rows for a CPU, and CUTLASS's tiles for a GPU. Only the shape [experts, K, N] betrays the latter.
    is_transposed = any(each.stored[1] == each.shape[2] != each.shape[1] for each in layers)
    if kind == "int" and (prepacked == 1 or (prepacked and is_transposed)):
        raise UnsupportedError("the weights are prepacked for a GPU; export them with weights_prepacked=0")
    # The schema has FP4 in rows like any codes, but its writers and its one kernel pack it along N.
    is_along_n = all(each.stored[1] == each.shape[2] for each in layers) and (kind, prepacked) != ("nvfp4", 1)
    for layer in layers:
        if kind in FP4_BLOCKS:
            _read_fp4(g, layer, FP4_BLOCKS[kind], is_along_n)
        else:
            (_read_integers if kind == "int" else _read_fp8)(g, layer, block_size)
