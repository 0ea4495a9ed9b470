"""Which layers a request means, and why the others stay wide."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.graph.edit import DERIVED_FROM
from sonnx_q.quantization.ptq.discovery import find_layers, other_constants
from sonnx_q.quantization.ptq.layers import WeightedNode
from sonnx_q.quantization.ptq.notes import A_TABLE, EXCLUDED
from sonnx_q.quantization.ptq.recipe import Recipe


def choose_layers(
    model: ir.Model, exclude: Iterable[str], embeddings: bool, blocks: Recipe | None
) -> tuple[list[WeightedNode], dict[str, str]]:
    """The layers to quantize, and by name the reason for each other layer or large constant.

    Only layers that suit the recipe `blocks` are taken. Those of one name go together.
    """
    layers = find_layers(model)
    others = other_constants(model, layers)
    reasons = {layer.name: A_TABLE for layer in layers if layer.is_table and not embeddings}
    if all(layer.name in reasons for layer in layers):
        found = "".join(
            f"; {name!r} is left wide, because {why}" for name, why in [*(reasons | others).items()][:3]
        )
        raise InputError(
            "the model has no product with a constant float32, float16 or bfloat16 weight"
            + (found or "; is it quantized already?")
        )
    for pattern in [exclude] if isinstance(exclude, str) else exclude:
        reasons |= dict.fromkeys(matching(layers, str(pattern)), EXCLUDED)
    for layer in layers:
        if blocks is not None and not blocks.suits(layer):
            reasons.setdefault(layer.name, f"blocks of {blocks.block_size} do not suit it")
    if not (chosen := [layer for layer in layers if layer.name not in reasons]):
        raise InputError("no layer is left to quantize: each is excluded, or unsuited to the block size")
    for layer in chosen:
        weight = layer.weight
        with np.errstate(invalid="ignore"):
            if not np.isfinite([float(weight.min()), float(weight.max())]).all():
                raise InputError(
                    f"weight {layer.root.name!r} of {layer.name!r} holds NaN or infinity; exclude it"
                )
    return chosen, reasons | others


def matching(layers: Sequence[WeightedNode], pattern: str) -> list[str]:
    def matches(layer: WeightedNode) -> bool:
        names = layer.name, layer.node.op_type, str(layer.root.name), str(layer.node.outputs[0].name)
        calls = [name for name, _ in layer.node.meta.get(DERIVED_FROM, ())]  # of functions, now inlined
        return pattern in calls or any(name == pattern or fnmatchcase(name, pattern) for name in names)

    if not (found := [layer.name for layer in layers if matches(layer)] or _feeding(layers, pattern)):
        raise InputError(
            f"exclude {pattern!r} matches no layer; layers have names such as {layers[0].name!r}"
        )
    return found


def _feeding(layers: Sequence[WeightedNode], name: str) -> list[str]:
    """A node without weights, which `compare` may blame, stands for the nearest layers before it."""
    by_node = {layer.node: layer.name for layer in layers}
    nodes = {node for graph in {layer.graph for layer in layers} for node in graph if node.name == name}
    while nodes and by_node.keys().isdisjoint(nodes):
        nodes = {before for node in nodes for before in node.predecessors()}
    return [by_node[node] for node in by_node if node in nodes]
