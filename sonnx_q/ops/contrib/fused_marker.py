"""The mark that a fused operator of an imported file leaves behind its decomposition."""

from collections.abc import Sequence
from typing import Any

from sonnx_q.formats.dtypes import Array, DType
from sonnx_q.ops.contrib.fake_quantize import DOMAIN
from sonnx_q.ops.registry import Gradients, operator


@operator("Fused", domain=DOMAIN)
def fused(*operands: Any, node: Array, packed: Sequence[int] = (), output_count: int) -> tuple[Any, ...]:
    """Hands on the decomposition's results. Export writes `node`, a serialized NodeProto, in its place.

    The operands are those results, then the node's inputs, and then, for each input whose position is in
    `packed`, the codes that the decomposition reads in place of its bytes.
    """
    return operands[:output_count]


@fused.types
def _(*dtypes: DType | None, **attributes: Any) -> Sequence[DType | None]:
    return dtypes


@fused.gradient
def _(dy: tuple[Array | None, ...], *_: Any, **attributes: Any) -> Gradients:
    return dy
