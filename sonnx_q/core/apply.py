"""The one place where an operator is computed and recorded."""

from collections.abc import Mapping, Sequence
from typing import Any

from sonnx_q.core.registry import Operator
from sonnx_q.core.tensor import Tensor


def apply(
    op: Operator, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any], output_count: int = 1
) -> list[Tensor]:
    results = op.compute([None if x is None else x.data for x in inputs], attributes, output_count)
    return [Tensor(data=y) for y in results]
