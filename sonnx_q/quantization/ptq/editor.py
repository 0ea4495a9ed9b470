"""Add named nodes and constants to a model that will be written out again."""

import mmap
import os
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import IO

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.builder import Inserter
from sonnx_q.graph.edit import Names, Slot, discard
from sonnx_q.graph.nodes import operands, tensor_of
from sonnx_q.graph.spool import temporary_file, write_all
from sonnx_q.graph.weights import bytes_of, of_bytes

_SMALLEST_SPILLED = 1 << 16  # bytes


class _Spill:
    """Keeps tensors in a temporary file, which lasts as long as any of them."""

    @cached_property
    def _file(self) -> IO[bytes]:
        file = temporary_file()
        weakref.finalize(self, file.close)
        return file

    def add(self, array: Array) -> ir.TensorProtocol:
        tensor = tensor_of(array)
        data = bytes_of(tensor) if tensor.dtype.bitwidth < 8 else np.ravel(array).view(np.uint8)
        end = self._file.seek(0, os.SEEK_END)
        offset, length = end + -end % mmap.ALLOCATIONGRANULARITY, data.nbytes
        write_all(self._file, data.data, offset)

        def read() -> ir.TensorProtocol:
            pages = mmap.mmap(self._file.fileno(), length, access=mmap.ACCESS_READ, offset=offset)
            return of_bytes(np.frombuffer(pages, np.uint8), spilled)

        spilled = ir.LazyTensor(read, tensor.dtype, ir.Shape(array.shape))
        return spilled


class _SpillingInserter(Inserter):
    def __init__(
        self, before: ir.Node, names: Names, stem: str, home: ir.Graph | None, spill: _Spill
    ) -> None:
        super().__init__(before, names, stem, home)
        self._spill = spill

    def constant(self, data: Array | np.generic | ir.TensorProtocol, name: str | None = None) -> ir.Value:
        if isinstance(data, np.ndarray) and data.nbytes >= _SMALLEST_SPILLED:
            data = self._spill.add(data)
        return super().constant(data, name)


class Editor:
    """Large new constants wait on disk, so that a model of any size can be edited."""

    def __init__(self, model: ir.Model) -> None:
        self.graph = model.graph
        self.names = Names(model.graph)
        self._spill = _Spill()

    def before(self, node: ir.Node, stem: str | None) -> Inserter:
        return _SpillingInserter(node, self.names, str(stem), None, self._spill)

    def after(self, value: ir.Value, graph: ir.Graph) -> Inserter:
        """Makes nodes that come before every reader of `value` in `graph`."""
        nodes, producer = list(graph), value.producer()
        position = nodes.index(producer) + 1 if producer is not None and producer.graph is graph else 0
        return self.before(nodes[position], value.name)

    def shared_by(self, nodes: Sequence[ir.Node]) -> Inserter:
        """Makes constants that all of `nodes` can read."""
        is_local = all(node.graph is nodes[0].graph for node in nodes)
        return _SpillingInserter(
            nodes[0], self.names, "shared", None if is_local else self.graph, self._spill
        )

    def connect(self, slots: Iterable[Slot], value: ir.Value) -> None:
        """Make `slots` read `value`, and remove what only they read before."""
        for node, index in list(slots):
            if index >= len(node.inputs):
                node.resize_inputs(index + 1)
            old = node.inputs[index]
            if old is not None and value.type is None:
                value.type, value.shape = old.type, old.shape
            node.replace_input_with(index, value)
            discard(old)

    def set_constant(self, slots: Sequence[Slot], array: Array, suffix: str) -> None:
        """Give `slots` a constant of their own: others may share the one that they read."""
        node, index = slots[0]
        old = operands(node, index + 1)[index]
        g = self.shared_by([node for node, _ in slots])
        self.connect(slots, g.constant(np.asarray(array, order="C"), f"{(old or node).name}_{suffix}"))

    def replace_constant(self, value: ir.Value, array: Array) -> None:
        """Under its name. It is a new value, since an analysis remembers what the old one held."""
        node, index = (slots := list(value.uses()))[0]
        self.set_constant(slots, array, "new")
        operands(node, index + 1)[index].name = value.name
