"""The tensors that a file stores, in an order that is the same each time that it is loaded."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import onnx_ir as ir

from sonnx_q.eager.tensor import Tensor
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.edit import Names, discard, graphs_of
from sonnx_q.graph.nodes import nodes_of

_STATISTICS = (3, 4)  # of BatchNormalization's inputs


def stored_values(graph: ir.Graph) -> list[ir.Value]:
    """Initializers and the tensors of Constant nodes, of subgraphs too."""
    return [
        value
        for each in graphs_of(graph)
        for value in (
            *each.initializers.values(),
            *(node.outputs[0] for node in each if node.op_type == "Constant" and "value" in node.attributes),
        )
    ]


def is_narrow(dtype: ir.DataType) -> bool:
    return dtype != ir.DataType.STRING and dtype.bitwidth <= 8


def untie_statistics(graph: ir.Graph) -> dict[str, str]:
    """Give each running statistic a tensor of its own, and each new tensor's name with its original's.

    Exporters store equal tensors once, and a mean of zeros is equal to a bias of zeros until training starts.
    """
    names, untied = Names(graph), {}
    for node in nodes_of(graph):
        for position in _STATISTICS if node.op_type == "BatchNormalization" and len(node.inputs) == 5 else ():
            read = stored = node.inputs[position]
            is_shared = False
            while stored is not None and (alias := stored.producer()) and alias.op_type == "Identity":
                stored, is_shared = alias.inputs[0], True
            tensor = None if stored is None else ir.convenience.get_const_tensor(stored)
            if read is None or stored is None or tensor is None or not (is_shared or len(read.uses()) > 1):
                continue
            own = ir.val(None, tensor.dtype, tensor.shape.numpy())
            node.replace_input_with(position, own)
            if is_shared:
                discard(read)
            own.name = read.name if read.graph is None else names.value(f"{read.name}_{node.name}")
            own.const_value = ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=own.name)
            graph.register_initializer(own)
            untied[str(own.name)] = str(stored.name)
    return untied


class Deferred(Tensor):
    """A leaf whose values are worked out when they are first read. Most of a frozen model's never are."""

    def __init__(self, name: str | None, compute: Callable[[], Array]) -> None:
        self.name, self._compute = name, compute

    @cached_property
    def data(self) -> Array:
        return self._compute()

    def defer(self, compute: Callable[[], Array]) -> None:
        vars(self).pop("data", None)
        self._compute = compute

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: x for name, x in vars(self).items() if name != "_compute"}
        return Tensor, (), state | {"data": self.data}


def is_untouched(x: Tensor) -> bool:
    return isinstance(x, Deferred) and "data" not in vars(x)
