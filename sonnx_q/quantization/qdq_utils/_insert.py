"""Put Q, DQ and pre-quantization scale nodes into a GraphSurgeon graph."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32, HALVES, Array, DType, onnx_type
from sonnx_q.formats.linear import spread
from sonnx_q.ops.registry import OPERATORS
from sonnx_q.quantization.qdq_utils import _make as make

if TYPE_CHECKING:
    import onnx_graphsurgeon as gs

log = logging.getLogger("sonnx_q.qdq_utils")

_OPSET, _IR_VERSION = 21, 10  # the first with INT4 and blocks


def insert_dq_nodes(
    graph: gs.Graph,
    scales: Mapping[str, Array],
    quantized_weights: Mapping[str, Array],
    attributes: Mapping[str, Any] | None = None,
    zero_points: Mapping[str, Array] | None = None,
) -> None:
    """In place: each weight named in `scales` becomes a DequantizeLinear of its INT4 codes.

    Args:
        graph: The graph to change.
        scales: By weight name.
        quantized_weights: The codes, by weight name, with one entry for each element.
        attributes: Of the new nodes. Without them, axis and block size follow from the shapes.
        zero_points: By weight name. With them, the codes are UINT4.

    Example:
        >>> graph = gs.import_onnx(onnx.load("model.onnx"))
        >>> weight = graph.tensors()["scores.W"].values
        >>> scale = abs(weight).max(0) / 7
        >>> qdq_utils.insert_dq_nodes(graph, {"scores.W": scale}, {"scores.W": np.rint(weight / scale)})
        >>> "scores.W_i4" in graph.tensors()
        True
    """
    element = onnx.TensorProto.INT4 if zero_points is None else onnx.TensorProto.UINT4
    readers, chains = _readers(graph), {}
    for name, given in scales.items():
        weight, scale = _weight(readers, name), np.asarray(given)
        dtype = scale.dtype if weight.dtype is None else make.dtype_from(weight.dtype)
        if scale.dtype not in (FLOAT32, *HALVES):
            scale = scale.astype(dtype)
        codes = np.asarray(_entry(quantized_weights, name, "quantized_weights"))
        if weight.shape is not None and tuple(weight.shape) != codes.shape:
            raise InputError(f"weight {name!r} has shape {tuple(weight.shape)}, but its codes {codes.shape}")
        inputs = [make.make_gs_quantized_weight(name, codes, element), make.make_gs_scale(name, scale)]
        if zero_points is not None:
            what = f"the zero point of {name!r}"
            offset = make.exactly(_entry(zero_points, name, "zero_points"), make.dtype_from(element), what)
            if offset.shape != scale.shape:
                raise InputError(f"{what} has shape {offset.shape}, but its scale {scale.shape}")
            inputs.append(make.constant(f"{name}_zp", offset))
        output = make.make_gs_dequantize_output(name, codes.shape, scale.dtype)
        layout = _layout(name, codes.shape, scale, attributes)
        chains[name] = [make.make_gs_dequantize_node(name, inputs, [output], layout)]
        if scale.dtype != dtype:
            chains[name].append(_cast(f"{name}_DequantizeLinear_Cast", output, dtype))
    _splice(graph, readers, chains)


def insert_qdq_nodes(
    graph: gs.Graph, scales: Mapping[str, Array], weight_map: Mapping[str, gs.Tensor]
) -> None:
    """In place: `graph` reads each weight in `scales` through an INT4 QuantizeLinear and DequantizeLinear.

    `weight_map` has the weights' tensors by name. Axis and block size follow from the shapes, and a scale
    takes the type of its weight.

    Example:
        >>> graph = gs.import_onnx(onnx.load("model.onnx"))
        >>> qdq_utils.insert_qdq_nodes(graph, {"scores.W": np.full(10, 0.1)}, graph.tensors())
        >>> "scores.W_QuantizeLinear_Output" in graph.tensors()
        True
    """
    readers, planned = _readers(graph), []
    for name, given in scales.items():
        _weight(readers, name)
        weight = _entry(weight_map, name, "weight_map")
        scale = np.asarray(given).astype(make.dtype_from(weight.dtype))
        planned.append((name, weight, scale, _layout(name, tuple(weight.shape), scale, None)))
    chains = {}
    for name, weight, scale, layout in planned:
        shared = [make.make_gs_scale(name, scale), make.make_gs_zp(name, scale.shape, onnx.TensorProto.INT4)]
        codes = make.make_gs_quantize_output(name, weight.shape, onnx.TensorProto.INT4)
        quantize = make.make_gs_quantize_node(name, [weight, *shared], [codes])
        quantize.attrs.update(layout)
        output = make.make_gs_dequantize_output(name, weight.shape, scale.dtype)
        chains[name] = [quantize, make.make_gs_dequantize_node(name, [codes, *shared], [output], layout)]
    _splice(graph, readers, chains)


def insert_pre_quant_scale_nodes(
    graph: gs.Graph, input_tensors: Mapping[str, str], pre_quant_scale: Mapping[str, Array]
) -> None:
    """In place: divide the activation that meets each dequantized weight by that weight's scale.

    Args:
        graph: One that has its DequantizeLinear nodes already.
        input_tensors: The name of each weight's activation, by weight name.
        pre_quant_scale: A factor for each of the activation's channels, by weight name.

    Example:
        >>> graph = gs.import_onnx(onnx.load("model.onnx"))
        >>> qdq_utils.insert_qdq_nodes(graph, {"hidden.W": np.full(32, 0.1)}, graph.tensors())
        >>> qdq_utils.insert_pre_quant_scale_nodes(graph, {"hidden.W": "x"}, {"hidden.W": np.full(32, 2.0)})
        >>> graph.tensors()["hidden.W_awq_scale"].values[:2]
        array([0.5, 0.5], dtype=float32)
    """
    readers, planned = _readers(graph), []
    for name, given in pre_quant_scale.items():
        activation = _entry(input_tensors, name, "input_tensors")
        base = f"{name}_DequantizeLinear"
        dequantized = readers.get(f"{base}_Cast") or readers.get(f"{base}_Output", [])
        products = [(g, n) for g, n, _ in dequantized if n.op in ("Gemm", "MatMul")]
        slots = [(g, n, i) for g, n in products for i, x in enumerate(n.inputs[:2]) if x.name == activation]
        if not slots:
            raise InputError(
                f"no Gemm or MatMul reads both {activation!r} and the dequantized {name!r}; "
                "call insert_dq_nodes or insert_qdq_nodes first"
            )
        _, reader, position = dequantized[0]
        with np.errstate(all="ignore"):
            factor = (1 / np.asarray(given, np.float64)).astype(
                make.dtype_from(reader.inputs[position].dtype)
            )
        if not np.isfinite(factor.astype(FLOAT32)).all():
            raise InputError(
                f"the scale of {name!r} has a value whose inverse is not a finite {factor.dtype}"
            )
        planned.append((name, factor, slots))
    for name, factor, slots in planned:
        for count, (owner, node, position) in enumerate(slots):
            x, base = node.inputs[position], f"{name}_{count}" if count else name
            is_transposed = bool(node.attrs.get("transB" if position else "transA"))
            sums_rows = is_transposed != bool(position) and (x.shape is None or len(x.shape) > 1)
            constant = make.make_gs_awq_scale(base, factor.reshape(-1, 1) if sums_rows else factor)
            output = make.make_gs_pre_quant_scale_output(base, x.shape, factor.dtype)
            owner.nodes.append(make.make_gs_pre_quant_scale_node(base, [x, constant], [output]))
            node.inputs[position] = output
    graph.cleanup().toposort()


_Readers = Mapping[str, Sequence[tuple["gs.Graph", "gs.Node", int]]]


def _readers(graph: gs.Graph) -> _Readers:
    """For each tensor name: the graph, node and input position of each of its readers."""
    if not isinstance(graph, make.graphsurgeon().Graph):
        raise InputError(f"expected a Graph of onnx_graphsurgeon, not {type(graph).__name__}")
    readers: dict[str, list[tuple[gs.Graph, gs.Node, int]]] = {}
    for owner in (graph, *graph.subgraphs(recursive=True)):
        for node in owner.nodes:
            for position, x in enumerate(node.inputs):
                readers.setdefault(x.name, []).append((owner, node, position))
    return readers


def _cast(name: str, x: gs.Tensor, dtype: DType) -> gs.Node:
    attributes, output = {"to": int(onnx_type(dtype))}, make.variable(name, x.shape, dtype)
    return make.graphsurgeon().Node("Cast", name, attributes, [x], [output])


def _weight(readers: _Readers, name: str) -> gs.Tensor:
    if name not in readers:
        raise InputError(f"no node of the graph reads a weight named {name!r}")
    _, node, position = readers[name][0]
    return node.inputs[position]


def _entry(mapping: Mapping[str, Any], name: str, label: str) -> Any:
    if name not in mapping:
        raise InputError(f"{label} has no entry for {name!r}")
    return mapping[name]


def _layout(
    name: str, shape: tuple[int, ...], scale: Array, given: Mapping[str, Any] | None
) -> Mapping[str, Any]:
    """The attributes under which `scale` fits a weight of `shape`."""
    layout = _implied_layout(shape, scale.shape) if given is None else given
    try:
        spread(scale, shape, layout.get("axis", 1), layout.get("block_size", 0))
    except InputError as error:
        raise InputError(f"the scale does not fit weight {name!r}: {error}") from None
    return layout


def _implied_layout(shape: tuple[int, ...], scales: tuple[int, ...]) -> dict[str, int]:
    if len(scales) <= 1 and scales in ((), (1,)):
        return {}
    if len(scales) == 1 and scales[0] in shape:
        return {} if shape[1:2] == scales else {"axis": shape.index(scales[0])}
    axis = next((i for i, (n, m) in enumerate(zip(shape, scales, strict=False)) if n != m), 0)
    if len(scales) != len(shape) or not scales[axis]:
        return {}
    # With a short last block several sizes fit, and the one in use is a power of two.
    least = -(-shape[axis] // scales[axis])
    power = 1 << (least - 1).bit_length()
    is_short = shape[axis] % scales[axis] and -(-shape[axis] // power) == scales[axis]
    return {"axis": axis, "block_size": power if is_short else least}


def _splice(graph: gs.Graph, readers: _Readers, chains: Mapping[str, Sequence[gs.Node]]) -> None:
    """Let each weight's readers read the end of its chain. The main graph's values are seen everywhere."""
    for name, chain in chains.items():
        graph.nodes.extend(chain)
        for _, node, position in readers[name]:
            node.inputs[position] = chain[-1].outputs[0]
    graph.cleanup().toposort()
    if chains:
        _allow_int4(graph)


def _allow_int4(graph: gs.Graph) -> None:
    """Raise the opset where that changes the form of no node."""
    graph.ir_version = graph.ir_version and max(graph.ir_version, _IR_VERSION)
    if graph.opset >= _OPSET:
        return
    graphs = (graph, *graph.subgraphs(recursive=True))
    used = {node.op for owner in graphs for node in owner.nodes if not node.domain}
    changed = sorted(op for op in used if _changes_form(op, graph.opset)) + [f.name for f in graph.functions]
    if changed:
        log.warning(
            "INT4 needs opset %d, where %s cannot stay as in opset %d: convert the model to it first",
            *(_OPSET, ", ".join(changed), graph.opset),
        )
        return
    graph.opset = _OPSET
    for imported in graph.import_domains or ():
        if imported.domain in ("", "ai.onnx"):
            imported.version = _OPSET


def _changes_form(op_type: str, opset: int) -> bool:
    op = OPERATORS.get(("", op_type))
    return op is not None and op.upgrade_for(opset) is not op.upgrade_for(_OPSET)
