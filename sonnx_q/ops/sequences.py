"""Sequences, which are lists of arrays, and optionals, which are their content or None.

The gradient of a sequence is a dict by position, without the items that have none.
"""

from typing import Any, TypeAlias

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.interpreter import Subgraph
from sonnx_q.ops.registry import Gradients, operator

ByPosition: TypeAlias = dict[int, Array]


def _position(position: Array | None, sequence: list[Array], last: int) -> int:
    index = last if position is None else position.item()
    if not -len(sequence) <= index <= last:
        raise InputError(f"position {index} is out of range for a sequence of {len(sequence)}")
    return index + len(sequence) if index < 0 else index


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


@operator("SequenceConstruct")
def sequence_construct(*items: Array) -> list[Array]:
    return list(items)


@sequence_construct.gradient
def _(dy: ByPosition, y: list[Array], *items: Array) -> Gradients:
    return [dy.get(i) for i in range(len(items))]


@operator("SequenceLength")
def sequence_length(sequence: list[Array]) -> Array:
    return np.array(len(sequence), np.int64)


@operator("SequenceAt")
def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[_position(position, sequence, len(sequence) - 1)]


@sequence_at.gradient
def _(dy: Array, y: Array, sequence: list[Array], position: Array) -> Gradients:
    return [{position.item() % len(sequence): dy}]


@operator("SequenceInsert")
def sequence_insert(sequence: list[Array], item: Array, position: Array | None = None) -> list[Array]:
    index = _position(position, sequence, len(sequence))
    return [*sequence[:index], item, *sequence[index:]]


@sequence_insert.gradient
def _(
    dy: ByPosition, y: list[Array], sequence: list[Array], item: Array, position: Array | None = None
) -> Gradients:
    index = _position(position, sequence, len(sequence))
    return [{i - (i > index): each for i, each in dy.items() if i != index}, dy.get(index)]


@operator("SequenceErase")
def sequence_erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    index = _position(position, sequence, len(sequence) - 1)
    return sequence[:index] + sequence[index + 1 :]


@sequence_erase.gradient
def _(dy: ByPosition, y: list[Array], sequence: list[Array], position: Array | None = None) -> Gradients:
    index = _position(position, sequence, len(sequence) - 1)
    return [{i + (i >= index): each for i, each in dy.items()}]


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@concat_from_sequence.gradient
def _(dy: Array, y: Array, sequence: list[Array], *, axis: int, new_axis: int) -> Gradients:
    ends = np.cumsum([1 if new_axis else x.shape[axis] for x in sequence])
    parts = zip(np.split(dy, ends[:-1], axis), sequence, strict=True)
    return [{i: part.reshape(x.shape) for i, (part, x) in enumerate(parts)}]


@operator("SplitToSequence")
def split_to_sequence(
    x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    size = x.shape[axis]
    if split is None or not split.ndim:
        step = 1 if split is None else split.item()
        if step <= 0:
            raise InputError(f"split is {step}; expected a positive length")
        lengths = [min(step, size - start) for start in range(0, size, step)]
    else:
        lengths = split.tolist()
        if sum(lengths) != size or min(lengths, default=0) < 0:
            raise InputError(f"the lengths {lengths} do not split an axis of {size}")
    parts = np.split(x, np.cumsum(lengths, dtype=np.int64), axis)[:-1]
    return [part.squeeze(axis) for part in parts] if split is None and not keepdims else parts


@split_to_sequence.gradient
def _(
    dy: ByPosition, y: list[Array], x: Array, split: Array | None = None, *, axis: int, keepdims: int
) -> Gradients:
    dtype = next(iter(dy.values())).dtype
    parts = [dy[i] if i in dy else np.zeros(part.shape, dtype) for i, part in enumerate(y)]
    return [concat_from_sequence(parts, axis=axis, new_axis=y[0].ndim < x.ndim)]


@operator("SequenceMap")
def sequence_map(sequence: list[Array], *others: Any, body: Subgraph) -> tuple[list[Array], ...]:
    columns = [x if isinstance(x, list) else [x] * len(sequence) for x in (sequence, *others)]
    rows = [body(*items) for items in zip(*columns, strict=True)]
    return tuple([row[i] for row in rows] for i in range(len(body.graph.outputs)))


@operator("Optional")
def optional(content: Any = None, *, type: Any = None) -> Any:
    return content


@operator("OptionalHasElement")
def optional_has_element(content: Any = None) -> Array:
    return np.array(content is not None)


@operator("OptionalGetElement")
def optional_get_element(content: Any) -> Any:
    if content is None:
        raise InputError("the optional is empty")
    return content


@optional.gradient
@optional_get_element.gradient
def _(dy: Any, *_: Any, **__: Any) -> Gradients:
    return [dy]
