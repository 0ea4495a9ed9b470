"""Give an imported graph low-rank adapters, merge them into it, and keep them in a file of their own."""

import logging
import math
import numbers
import zipfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.eager.device import CPU
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.finetune.imported import ImportedGraph
from sonnx_q.finetune.lora import (
    Linear,
    Lora,
    is_transposed,
    linear_layers,
    names_of,
    unadaptable,
    weight_path,
)
from sonnx_q.finetune.stored import stored_values
from sonnx_q.graph.files import replacing
from sonnx_q.graph.nodes import describe, nodes_of
from sonnx_q.graph.save import to_proto
from sonnx_q.graph.source import Source
from sonnx_q.layer.base import checked_patterns, matches

_logger = logging.getLogger("sonnx_q.finetune")
_ALPHA = "alpha"


def listed(names: Sequence[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def with_adapters(
    imported: ImportedGraph, rank: int, alpha: float | None, targets: str | Collection[str] | None
) -> ImportedGraph:
    if not isinstance(rank, numbers.Integral) or rank < 1:
        raise InputError(f"rank is {rank!r}; expected a positive integer")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < alpha < math.inf):
        raise InputError(f"alpha is {alpha!r}; expected a positive number or None")
    source = _base(imported)
    model = source.model()
    layers = linear_layers(model, source.model())
    if targets is None:
        layers = [layer for layer in layers if not layer.is_tied]
        if skipped := [describe(node) for node in unadaptable(model)]:
            _logger.warning("%s can take no adapter, and will not train", listed(skipped))
    else:
        names = [name for layer in layers for name in (layer.name, *layer.node_names)]
        patterns = checked_patterns(targets, names, "linear layer")
        layers = [x for x in layers if any(matches(name, patterns) for name in (x.name, *x.node_names))]
    if not layers:
        raise InputError("the model has no linear layer for an adapter")
    adapted = _adapted(imported, source, Lora(int(rank), float(alpha or rank), tuple(layers)))
    for layer in layers:  # B starts at zero, so the model starts as it was
        bound, down = 1 / math.sqrt(layer.inputs), adapted.tensors[names_of(layer)[0]]
        down.copy_from(CPU.random.uniform(-bound, bound, down.shape))
    return adapted


def _base(imported: ImportedGraph) -> Source:
    """The file, with whatever has been done to its weights."""
    if imported.structure.lora is not None:
        raise InputError("the model has adapters already; call merge_lora() first")
    if not imported.quantizers and not imported.has_changed():
        return imported.source
    if (model := imported.written_back()) is None:
        raise UnsupportedError("adapters go beside a file's weights; export this model, and load that, first")
    return Source(to_proto(model))


def _adapted(imported: ImportedGraph, source: Source, lora: Lora) -> ImportedGraph:
    adapted = _frozen(ImportedGraph(source, follows_mode=True, lora=lora), imported)
    for name in lora.names:
        adapted.frozen.remove(name)
        adapted.tensors[name].requires_grad = adapted.tensors[name].stores_grad = True
    return adapted


def _frozen(new: ImportedGraph, old: ImportedGraph) -> ImportedGraph:
    new.keeps_statistics, new.frozen = old.keeps_statistics, set(new.tensors)
    new.make_parameters()
    return new


def _lora_of(imported: ImportedGraph) -> Lora:
    if imported.structure.lora is None:
        raise InputError("the model has no adapters; call add_lora() first")
    return imported.structure.lora


def merged(imported: ImportedGraph) -> ImportedGraph:
    lora, plain = _lora_of(imported), _frozen(ImportedGraph(imported.source, follows_mode=True), imported)
    if imported.quantizers:
        raise UnsupportedError("the adapters cannot be merged after fake_quantize")
    masters = {*plain.master_names(), *imported.master_names()}
    for name in plain.structure.own_names & plain.tensors.keys() & imported.tensors.keys() - masters:
        plain.tensors[str(name)] = imported.tensors[str(name)]  # the caller may have let them train
    graph = plain.structure.edited().graph
    nodes, stored = nodes_of(graph), dict(zip(stored_values(graph), plain.structure.stored, strict=True))
    packed = {place: codes for codes, place in plain.structure.packed_in.items()}
    for layer in lora.layers:
        down, up = (imported.tensors[name].data for name in names_of(layer))
        update, node = down @ (up * np.float32(lora.alpha / lora.rank)), nodes[layer.nodes[0]]
        alphas = {nodes[index].attributes.get_float("alpha", 1) for index in layer.nodes}  # of a Gemm
        if len(alphas) > 1 or not (alpha := alphas.pop()):
            raise UnsupportedError(
                f"the adapter of {layer.name!r} cannot be merged: its alpha is 0, or varies"
            )
        update /= np.float32(alpha)
        weights = [packed[index, 1] for index in layer.nodes if (index, 1) in packed]
        for weight in weights or [_stored_weight(layer, nodes, stored, plain)]:
            plain.add_to(weight, np.ascontiguousarray(update.T if is_transposed(node) else update))
    return plain


def _stored_weight(
    layer: Linear, nodes: Sequence[ir.Node], stored: dict[ir.Value, ir.Value | None], plain: ImportedGraph
) -> ir.Value:
    paths = [weight_path(nodes[index].inputs[1]) for index in layer.nodes]
    makers = {node for path in paths for x in path if (node := x.producer())}
    readers = _all_of(x.consumers() for path in paths for x in path) - makers
    weight = stored.get(paths[0][-1])
    if readers - {nodes[index] for index in layer.nodes}:
        reason = "other nodes read that weight too"
    elif weight not in (*plain.structure.floats, *plain.structure.quantized):
        reason = "its format has no scales to round to"
    elif weight is None or len(weight.shape or ()) != 2 or any(x.op_type == "Reshape" for x in makers):
        reason = "it is not stored as a matrix"
    else:
        return weight
    raise UnsupportedError(f"the adapter of {layer.name!r} cannot be merged: {reason}")


def _all_of(groups: Iterable[Iterable[ir.Node]]) -> set[ir.Node]:
    return {node for group in groups for node in group if node.op_type != "Shape"}


def save(imported: ImportedGraph, path: Path) -> None:
    lora = _lora_of(imported)
    arrays: dict[str, Any] = {name: imported.tensors[name].data for name in lora.names}
    arrays[_ALPHA] = lora.alpha
    with replacing(path) as file:
        np.savez(file, **arrays)


def loaded(imported: ImportedGraph, path: Path) -> ImportedGraph:
    """`imported` itself if it has adapters. Nothing changes unless all of the file fits."""
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
        alpha, rank = float(arrays.pop(_ALPHA)), min(x.shape[1] for n, x in arrays.items() if n.endswith("A"))
    except (OSError, ValueError, TypeError, LookupError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read adapters from {path}: {error}") from error
    lora, source = imported.structure.lora, imported.source
    if lora is None:
        source = _base(imported)
        layers = linear_layers(source.model(), source.model())
        lora = Lora(rank, alpha, tuple(layer for layer in layers if names_of(layer)[0] in arrays))
    shapes = {name: shape for layer in lora.layers for name, shape in lora.shapes_of(layer).items()}
    for name in sorted({*shapes, *arrays}):
        found, wanted = arrays[name].shape if name in arrays else None, shapes.get(name)
        if found != wanted:
            raise InputError(
                f"{path} has {found or 'nothing'} for {name!r}, and the model {wanted or 'nothing'}"
            )
    if alpha != lora.alpha:
        raise InputError(f"{path} has alpha {alpha}, and the model {lora.alpha}")
    adapted = imported if imported.structure.lora else _adapted(imported, source, lora)
    for name, array in arrays.items():
        adapted.tensors[name].copy_from(array)
    return adapted
