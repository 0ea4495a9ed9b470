"""What expansions ask of their operands' shapes, so that their parts do not broadcast a mistake."""

from collections.abc import Sequence

from sonnx_q.errors import InvalidModelError, UnsupportedError
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.shapes import Size, fixed_shape, sizes_of
from sonnx_q.ops.composing import ints, known_size, size_of


def static_shape(name: str, x: Value) -> tuple[int, ...]:
    if (shape := fixed_shape(x)) is None:
        raise UnsupportedError(f"the shape of {name} must be known before the run, and not be empty")
    return shape


def check_sizes(name: str, x: Value | None, expected: Sequence[Size | None] | None) -> None:
    """As far as the graph shows them. None stands for any size, or for any shape."""
    if (sizes := sizes_of(x)) is None or expected is None:
        return
    pairs = zip(sizes, expected, strict=False)
    if len(sizes) != len(expected) or any(
        isinstance(n, int) and isinstance(m, int) and n != m for n, m in pairs
    ):
        found, wanted = (
            ", ".join(str(n) if isinstance(n, int) else "?" for n in s) for s in (sizes, expected)
        )
        raise InvalidModelError(f"{name} has shape ({found}); expected ({wanted})")


def shape_from(g: Builder, *parts: Value | int) -> Value:
    """A shape, from numbers and from lists of sizes."""
    return g("Concat", *(ints(part) if isinstance(part, int) else part for part in parts), axis=0)


def reshaped(g: Builder, x: Value, *parts: Value | int) -> Value:
    """A size of 0 is 0, so empty tensors pass."""
    return g("Reshape", x, shape_from(g, *parts), allowzero=1)


def in_groups(g: Builder, name: str, x: Value, count: int) -> Value:
    """[..., count * size] as [..., count, size]."""
    width = known_size(x, -1)
    if count < 1 or (width or 0) % count:
        raise InvalidModelError(f"the {width} channels of {name} are not {count} equal groups")
    size = g("Div", size_of(g, x, -1), ints(count)) if width is None else width // count
    return reshaped(g, x, g("Shape", x, end=-1), count, size)


def ungrouped(g: Builder, x: Value) -> Value:
    """[..., count, size] as [..., count * size]."""
    return reshaped(g, x, g("Shape", x, end=-2), g("Mul", size_of(g, x, -2), size_of(g, x, -1)))


def sliced(g: Builder, x: Value, axis: int, start: int, end: int = 2**63 - 1, step: int = 1) -> Value:
    return g("Slice", x, ints(start), ints(end), ints(axis), ints(step))


def padded_to(g: Builder, x: Value, axis: int, size: int, *, in_front: bool = False) -> Value:
    missing = g("Sub", ints(size), size_of(g, x, axis))
    return g("Pad", x, shape_from(g, *((missing, 0) if in_front else (0, missing))), None, ints(axis))
