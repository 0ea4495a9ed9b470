"""Value numbering while composites expand: a model's layers all ask for the same sizes and positions."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from sonnx_q.graph.builder import Builder, Operand
from sonnx_q.graph.shapes import MOST_FOLLOWED, sizes_of
from sonnx_q.ops.registry import OPERATORS

Computed: TypeAlias = dict[Hashable, tuple[ir.Value, ...]]
"""What earlier expansions in one graph have made."""


class SharingBuilder(Builder):
    """Makes no node that was made before. `simplify` would remove it, but making it is the cost."""

    def __init__(
        self, replaced: ir.Node, normalize_node: Callable[[ir.Node], Sequence[ir.Value]], computed: Computed
    ) -> None:
        super().__init__(replaced, normalize_node)
        self._computed = computed

    def many(
        self,
        count: int,
        op_type: str,
        *inputs: Operand,
        domain: str = "",
        name: str | None = None,
        **attributes: Any,
    ) -> tuple[ir.Value, ...]:
        key = _key(count, op_type, domain, inputs, attributes)
        if key is None or key not in self._computed:
            results = super().many(count, op_type, *inputs, domain=domain, name=name, **attributes)
            return results if key is None else self._computed.setdefault(key, results)
        return self._computed[key]


def _key(
    count: int, op_type: str, domain: str, inputs: Sequence[Operand], attributes: dict[str, Any]
) -> Hashable | None:
    if op_type == "Shape" and isinstance(x := inputs[0], ir.Value) and (sizes := sizes_of(x)) is not None:
        return op_type, sizes[attributes.get("start") : attributes.get("end")]
    op = OPERATORS.get((domain, op_type))
    is_plain = all(isinstance(a, int | float | str | tuple | None) for a in attributes.values())
    if op is None or op.random or op_type == "Identity" or not is_plain:  # an Identity carries a name
        return None
    return count, op_type, domain, tuple(map(_operand_key, inputs)), repr(attributes)


def _operand_key(x: Operand) -> Hashable:
    """Only integers count by their contents: two equal float weights may be trained apart."""
    if isinstance(x, np.ndarray | np.generic):
        return (x.shape, x.tobytes()) if x.dtype == np.int64 and x.size <= MOST_FOLLOWED else object()
    return x
