"""An ONNX file as a Model."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Self

import onnx_ir as ir

from sonnx_q.eager.tensor import Tensor
from sonnx_q.formats.dtypes import is_float
from sonnx_q.graph.source import ModelOrPath
from sonnx_q.layer.base import checked_patterns, matches
from sonnx_q.layer.quantizer import Quantizer
from sonnx_q.model import Model
from sonnx_q.sonnx.singa_rep import SingaRep


class SONNXModel(Model):
    """Every weight is a parameter under its name in the file, unless `freeze` names it.

    A stored narrow weight becomes a float master that is rounded, with the file's scales, in each pass.
    """

    def __init__(self, onnx_model: ModelOrPath, freeze: str | Collection[str] = ()) -> None:
        self.sg_ir = SingaRep(onnx_model)
        self.sg_ir.is_graph = True
        self.freeze(freeze)

    def forward(self, *input: Any, **options: Any) -> Any:
        """A list of Tensors. The options are those of `SingaRep.run`."""
        return self.sg_ir.run(input, **options)

    def freeze(self, names: str | Collection[str]) -> Self:
        """Fix the weights and running statistics that these names, prefixes or wildcards match."""
        weights = self.sg_ir.tensor_map
        patterns = checked_patterns(names, weights, "weight")
        for name, x in weights.items():
            if matches(name, patterns):
                x.requires_grad = x.stores_grad = False
                self.sg_ir._imported.frozen.add(name)
        return self

    def _tensors(self) -> dict[str, Tensor]:
        stored = set(self.sg_ir._imported.stored_names)
        imported = {
            self._path(name): x
            for name, x in self.sg_ir.tensor_map.items()
            if x.stores_grad or (name in stored and is_float(x.data.dtype))
        }
        return imported | super()._tensors()

    def _complete(self, loaded: Collection[str]) -> Collection[str]:
        """A checkpoint that lacks only masters was made with their codes fixed, whatever its scales."""
        imported = self.sg_ir._imported
        lacking = {
            self._path(name): name for name in imported.master_names() if self._path(name) not in loaded
        }
        if any(path not in loaded and path not in lacking for path in self._tensors()):
            return ()
        imported.restore_masters(lacking.values())
        return lacking

    def _quantization_sites(self) -> list[tuple[list[str | None], Callable[[str, str | None], None]]]:
        imported = self.sg_ir._imported
        nodes = filter(imported.roles.has_float_weight, imported.graph)
        return [([node.name, *_weight_names(node)], partial(self._quantize, node)) for node in nodes]

    def _quantize(self, node: ir.Node, weights: str, activations: str | None) -> None:
        quantizer = self.sg_ir._imported.quantizers[node] = Quantizer(weights, activations)
        self.register_layers({f"{node.outputs[0].name}.quantizer": quantizer})


def _weight_names(node: ir.Node) -> list[str | None]:
    """Of a product's second operand, and of what that was transposed or reshaped from."""
    names, value = [], node.inputs[1]
    while value is not None:
        names.append(value.name)
        value = next(iter(producer.inputs), None) if (producer := value.producer()) else None
    return names
