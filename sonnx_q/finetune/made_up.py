"""Tell which made-up name of one loading of a model is which of another.

Decompositions name what they make `<operator>~<serial number>`. The numbers differ between releases, and in
the first between loadings, but their order does not. So pickles and checkpoints are matched by order.
"""

import bisect
from collections import defaultdict
from collections.abc import Collection, Container, Hashable, Mapping, Sequence

from sonnx_q.errors import InputError
from sonnx_q.finetune.structure import MADE_UP, Site, Structure
from sonnx_q.layer.quantizer import Quantizer


def is_made_up(name: str, structure: Structure) -> bool:
    """`name` may have a layer's path in front of it, and a quantizer's state behind it."""
    found = MADE_UP.search(name)
    return found is not None and name not in structure.own_names and found[0] not in structure.own_names


def _parsed(name: str) -> tuple[str, int]:
    found = MADE_UP.search(name)
    assert found is not None
    return found[1], int(found[2])


def paired(
    old: Mapping[str, Hashable], new: Mapping[str, Hashable], optional: Container[str]
) -> dict[str, str]:
    """The new name of each old one, from made-up names and their kinds, where a kind has as many of both.

    The old names may lack all of those new ones that are `optional`.
    """
    groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, kinds in enumerate((old, new)):
        for name in sorted(kinds, key=lambda name: _parsed(name)[1]):
            groups[MADE_UP.sub(r"\1~", name), kinds[name]][side].append(name)
    pairs: dict[str, str] = {}
    for olds, news in groups.values():
        for candidates in news, [name for name in news if name not in optional]:
            if len(olds) == len(candidates):
                pairs.update(zip(olds, candidates, strict=True))
    return pairs


def sites_of_first_release(
    structure: Structure, quantizers: Mapping[int, Quantizer], constants: Sequence[str]
) -> dict[Site, Quantizer]:
    """Its pickles give a quantizer's node by position, in a graph whose decompositions have since changed.

    `constants` names that graph's initializers. A quantizer's own name holds that of its node's output.
    """
    sites = [site for site in structure.sites if site.position is not None]
    found: dict[Site, Quantizer] = {}
    waiting: dict[str, list[tuple[int, int, Quantizer]]] = defaultdict(list)
    for position, quantizer in sorted(quantizers.items()):
        name = f".{quantizer.name}".removesuffix(".quantizer")
        if named := [
            site for site in sites if site.label in structure.own_names and name.endswith(f".{site.label}")
        ]:
            found[max(named, key=lambda site: len(site.label))] = quantizer
        elif MADE_UP.search(name):
            op_type, serial = _parsed(name)
            waiting[op_type].append((position, serial, quantizer))
        else:
            raise InputError(f"the pickled quantizer {quantizer.name!r} belongs to no layer of its model")
    old_serials = _serials(structure, constants)
    new_serials = _serials(structure, structure.graph.initializers.keys() - structure.hoisted)
    for op_type, entries in waiting.items():
        alike = [x for x in sites if is_made_up(x.label, structure) and _parsed(x.label)[0] == op_type]
        serials = old_serials[op_type]
        for order, (position, serial, quantizer) in enumerate(entries):
            if len(entries) == len(alike):
                candidates = [alike[order]]
            elif (
                serials
                and alike
                and len(serials) % len(alike) == 0
                and len(serials) != len(new_serials[op_type])
            ):
                # Some were excluded. Each node made as many constants, so those before it tell which it is.
                candidates = alike[bisect.bisect(serials, serial) * len(alike) // len(serials) :][:1]
            else:
                candidates = [site for site in alike if site.position == position]
            if not candidates or candidates[0] in found:
                raise InputError(
                    f"cannot tell which {op_type} node the pickled quantizer {quantizer.name!r} is in"
                )
            found[candidates[0]] = quantizer
    return found


def _serials(structure: Structure, names: Collection[str]) -> Mapping[str, list[int]]:
    """By operator, in order."""
    serials: dict[str, list[int]] = defaultdict(list)
    for op_type, serial in sorted(_parsed(name) for name in names if is_made_up(name, structure)):
        serials[op_type].append(serial)
    return serials
