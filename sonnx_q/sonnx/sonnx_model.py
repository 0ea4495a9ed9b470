"""An ONNX file as a Model."""

import logging
import os
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from sonnx_q.eager.tensor import Tensor, array_from
from sonnx_q.finetune import adapters
from sonnx_q.finetune.made_up import is_made_up, paired
from sonnx_q.finetune.roles import UNREACHABLE_CODES
from sonnx_q.finetune.structure import Site
from sonnx_q.formats.dtypes import is_float
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.graph.source import ModelOrPath
from sonnx_q.layer.base import checked_patterns, matches
from sonnx_q.layer.quantizer import Quantizer
from sonnx_q.model import Model
from sonnx_q.sonnx.singa_rep import SingaRep

_logger = logging.getLogger("sonnx_q.finetune")


class SONNXModel(Model):
    """An ONNX file to train. Every weight is a parameter under its name in the file.

    A stored narrow weight becomes a float master that is rounded, with the file's scales, in each pass.
    A name, prefix or wildcard that matches nothing raises `InputError`. See docs/finetuning.md.

    Args:
        onnx_model: A path or a ModelProto.
        freeze: Names, prefixes or wildcards of the weights to leave as they are.
        freeze_statistics: Every BatchNormalization keeps to its stored mean and variance.

    Example:
        >>> net, batch = sonnx.SONNXModel("model.onnx", freeze="hidden"), Tensor(data=x)
        >>> net.train()
        >>> [scores] = net.forward(batch)
        >>> opt.SGD(0.01)(autograd.softmax_cross_entropy(scores, [3, 7]))
        >>> net.eval()
        >>> sonnx.save(sonnx.to_onnx([batch], net(batch)), "tuned.onnx")
    """

    def __init__(
        self, onnx_model: ModelOrPath, freeze: str | Collection[str] = (), *, freeze_statistics: bool = False
    ) -> None:
        self.sg_ir = SingaRep(onnx_model)
        self.sg_ir.is_graph = True
        self.sg_ir._imported.keeps_statistics = bool(freeze_statistics)
        self.freeze(freeze)
        if lost := [name for name, reason in self.fixed_weights().items() if reason == UNREACHABLE_CODES]:
            _logger.warning("%s will not train; fixed_weights() says why", adapters.listed(lost))

    def forward(self, *input: Any, **options: Any) -> Any:
        """A list of the outputs for the Tensors `input`. The `options` are those of `SingaRep.run`."""
        return self.sg_ir.run(input, **options)

    def freeze(self, names: str | Collection[str]) -> Self:
        """Fix the weights and running statistics that `names` match, whole or as prefixes or wildcards."""
        imported = self.sg_ir._imported
        known = {name: imported.structure.file_name(name) for name in self.sg_ir.tensor_map}
        packed = imported.structure.packed_names
        patterns = checked_patterns(names, [*known, *known.values(), *packed], "weight")
        for name, x in imported.tensors.items():
            if matches(name, patterns) or matches(known[name], patterns):
                x.requires_grad = x.stores_grad = False
                imported.frozen.add(name)
        return self

    def fixed_weights(self) -> dict[str, str]:
        """The stored floats and codes that are no parameters though nobody froze them, and what each is."""
        structure = self.sg_ir._imported.structure
        return {structure.file_name(str(x.name)): reason for x, reason in structure.fixed.items()}

    def add_lora(
        self, rank: int = 8, alpha: float | None = None, targets: str | Collection[str] | None = None
    ) -> Self:
        """Freeze the file's weights, and train `y = x W + (alpha / rank) x A B` for each linear layer.

        Narrow weights stay packed.

        Args:
            rank: The inner size of the adapters A and B.
            alpha: By default `rank`.
            targets: Names, prefixes or wildcards of weights or nodes. By default all layers but an output
                layer that is tied to the embeddings.

        Example:
            >>> net = sonnx.SONNXModel("model.onnx").add_lora(rank=2, targets="hidden")
            >>> net.get_params()["hidden.W.lora_A"].shape
            (32, 2)
        """
        self.sg_ir._imported = adapters.with_adapters(self.sg_ir._imported, rank, alpha, targets)
        return self

    def merge_lora(self) -> Self:
        """Add the adapters to their weights, and drop them. A quantized weight keeps its scales.

        Raises:
            SonnxError: If there are none, a weight is tied or shared, or `fake_quantize` was called.
        """
        self.sg_ir._imported = adapters.merged(self.sg_ir._imported)
        return self

    def save_lora(self, path: str | os.PathLike[str]) -> None:
        """Write the adapters alone to `path`, as an .npz file."""
        adapters.save(self.sg_ir._imported, Path(path))

    def load_lora(self, path: str | os.PathLike[str]) -> Self:
        """Read what `save_lora` wrote to `path`. A model without adapters gets those of the file."""
        self.sg_ir._imported = adapters.loaded(self.sg_ir._imported, Path(path))
        return self

    def _tensors(self) -> dict[str, Tensor]:
        stored, values = set(self.sg_ir._imported.stored_names), self.sg_ir._imported.structure.values
        imported = {
            self._path(name): x
            for name, x in self.sg_ir.tensor_map.items()
            if x.stores_grad or (name in stored and is_float(dtype_of(values[name])))
        }
        return imported | super()._tensors()

    def _frozen(self) -> Collection[str]:
        fixed = {self._path(str(name)) for name in self.sg_ir._imported.frozen}
        return [
            *super()._frozen(),
            *(name for name, x in self._tensors().items() if name in fixed and not x.stores_grad),
        ]

    def _complete(self, loaded: Collection[str]) -> Collection[str]:
        """A checkpoint that lacks only masters, or all that subgraphs store, was made with those fixed."""
        imported = self.sg_ir._imported
        own, fixed = self._tensors(), set(imported.master_names())
        if not any(self._path(name) in loaded for name in imported.structure.hoisted):
            fixed |= {name for name in imported.structure.hoisted if self._path(name) in own}
        # The first release trained few of the Constant nodes, and left statistics tied.
        later = {str(x.name) for x in imported.structure.floats} - set(imported.stored_names)
        fixed |= {name for name in later | imported.structure.untied.keys() if self._path(name) in own}
        lacking = {self._path(name): name for name in fixed if self._path(name) not in loaded}
        if any(path not in loaded and path not in lacking for path in own):
            return ()
        imported.restore_stored(lacking.values())
        return lacking

    def _own_names(self, given: Mapping[str, Any]) -> Mapping[str, str]:
        """What the decompositions of fused operators make may have had other names in another release."""
        structure, prefix = self.sg_ir._imported.structure, self._path("")

        def shapes(states: Mapping[str, Any]) -> dict[str, Hashable]:
            own = {name: x for name, x in states.items() if name.startswith(prefix)}
            return {
                name: np.shape(array_from(x))
                for name, x in own.items()
                if is_made_up(name.removeprefix(prefix), structure)
            }

        inner = [x for site, x in self.sg_ir._imported.quantizers.items() if site.position is None]
        optional = {*map(self._path, structure.hoisted), *(name for x in inner for name in x.get_states())}
        return paired(shapes(given), shapes(self.get_states()), optional)

    def _quantization_sites(self) -> list[tuple[list[str | None], Callable[[str, str | None], None]]]:
        return [
            (list(site.names), partial(self._quantize, site)) for site in self.sg_ir._imported.structure.sites
        ]

    def _quantize(self, site: Site, weights: str, activations: str | None) -> None:
        quantizers = self.sg_ir._imported.quantizers
        registered = vars(self).get("_registered", {})
        # One from a pickle is registered under the name that its site had then.
        key = next(
            (key for key, x in registered.items() if x is quantizers.get(site)), f"{site.label}.quantizer"
        )
        quantizers[site] = Quantizer(weights, activations)
        self.register_layers({key: quantizers[site]})
