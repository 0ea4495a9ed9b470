"""What a tensor is called on every rank, whichever layers that rank's batches have reached so far."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from sonnx_q.eager.tape import PARAMETERS
from sonnx_q.eager.tensor import Tensor
from sonnx_q.layer.base import LAYERS, Layer
from sonnx_q.layer.quantizer import Quantizer

_SERIAL = re.compile(r"~\d+")  # in a name that an import made up; it may differ between releases


class Address(NamedTuple):
    """A name alone would not do: layers outside any model all call their weight "W"."""

    root: tuple[str, int]
    """The class of the outermost layer, and which of that class it is. Loose parameters have ("", 0)."""
    name: str
    repeat: int

    def __str__(self) -> str:
        kind, number = self.root
        return f"{self.name!r} of {kind} number {number + 1}" if kind else f"the parameter {self.name!r}"


class Place(NamedTuple):
    address: Address
    root: Layer | None
    owner: Layer | None


def tensors_of(root: Layer) -> Iterator[tuple[str, Tensor, Layer]]:
    """With their names and layers. A quantizer's scale and zero point follow from its range."""
    for layer in root._descendants():
        for name, x in layer._tensors().items():
            if not isinstance(layer, Quantizer) or x is layer.range:
                yield name, x, layer


def roots() -> dict[tuple[str, int], Layer]:
    """The layers that are part of no other, in the order in which the program made them."""
    layers = list(LAYERS.values())
    inner = {id(sublayer) for layer in layers for sublayer in layer._sublayers()}
    found: dict[tuple[str, int], Layer] = {}
    counts: Counter[str] = Counter()
    for layer in (layer for layer in layers if id(layer) not in inner):
        kind = type(layer).__name__
        found[kind, counts[kind]] = layer
        counts[kind] += 1
    return found


def places() -> dict[Tensor, Place]:
    """Of every parameter and state in the process."""
    found: dict[Tensor, Place] = {}
    counts: Counter[tuple[tuple[str, int], str]] = Counter()

    def enter(x: Tensor, label: tuple[str, int], name: str, root: Layer | None, owner: Layer | None) -> None:
        if x not in found:
            key = label, _SERIAL.sub("~", name)
            found[x] = Place(Address(*key, counts[key]), root, owner)
            counts[key] += 1

    for label, root in roots().items():
        for name, x, owner in tensors_of(root):
            enter(x, label, name, root, owner)
    for loose in list(PARAMETERS.values()):
        if isinstance(loose, Tensor):
            enter(loose, ("", 0), loose.name or "", None, None)
    return found
