"""The tensor that `apply` takes and gives."""

from typing import Any

from sonnx_q.core.tape import Link


class Tensor:
    """An array and the link that made it. Inside a graph, `data` may also be a sequence or an optional."""

    def __init__(self, *, data: Any, requires_grad: bool = True, stores_grad: bool = False) -> None:
        self.data, self.requires_grad, self.stores_grad = data, requires_grad, stores_grad
        self.creator: Link | None = None
        self.output_index = 0
