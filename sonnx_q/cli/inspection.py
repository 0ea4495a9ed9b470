"""`sonnx-q inspect`."""

import logging
from collections import Counter
from logging.handlers import BufferingHandler
from math import inf
from pathlib import Path
from typing import Any, cast

import onnx_ir as ir
from rich.filesize import decimal

from sonnx_q.cli.terminal import Result
from sonnx_q.errors import SonnxError
from sonnx_q.graph.nodes import all_nodes, subgraphs_of
from sonnx_q.graph.source import Source
from sonnx_q.ops.registry import OPERATORS
from sonnx_q.passes.functions import schema_with_body
from sonnx_q.passes.normalize import normalize
from sonnx_q.report.text import printable, table

_ROWS_SHOWN = 20


def inspect_model(path: Path) -> Result:
    model, repairs = _with_repairs(path)
    nodes = all_nodes(model)
    facts: dict[str, Any] = {
        "opsets": {domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        "inputs": [_port(x) for x in model.graph.inputs if not x.is_initializer()],
        "outputs": [_port(y) for y in model.graph.outputs],
        "operators": dict(Counter(map(_operator, nodes)).most_common()),
        "weight_bytes": dict(weight_bytes(model).most_common()),
        "repairs": repairs,
        "unsupported": [{"node": x.name, "operator": _operator(x)} for x in nodes if _is_unknown(x, model)],
        "problem": None,
    }
    try:
        normalize(model)
    except SonnxError as error:
        facts["problem"] = str(error)
    return Result(facts, _text(facts))


def weight_bytes(model: ir.Model) -> Counter[str]:
    """By element type, as stored: initializers and tensor attributes, in subgraphs and functions too."""
    nodes = all_nodes(model)
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs_of(node))]
    tensors = [x.const_value for graph in graphs for x in graph.initializers.values()]
    tensors += [a.value for x in nodes for a in x.attributes.values() if a.type == ir.AttributeType.TENSOR]
    sizes: Counter[str] = Counter()
    for tensor in (tensor for tensor in tensors if tensor is not None):
        sizes[_element(tensor.dtype)] += tensor.nbytes
    return sizes


def _with_repairs(path: Path) -> tuple[ir.Model, list[str]]:
    logger, heard = logging.getLogger("sonnx_q.repair"), BufferingHandler(cast(int, inf))
    level, logger.propagate = logger.level, False
    logger.setLevel(logging.INFO)
    logger.addHandler(heard)
    try:
        return Source(path).model(), [record.getMessage() for record in heard.buffer]
    finally:
        logger.removeHandler(heard)
        logger.setLevel(level)
        logger.propagate = True


def _operator(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def _is_unknown(node: ir.Node, model: ir.Model) -> bool:
    return not (
        node.op_identifier() in model.functions
        or (node.domain, node.op_type) in OPERATORS
        or schema_with_body(node.op_type, node.domain, model.opset_imports.get(node.domain))
    )


def _element(dtype: ir.DataType) -> str:
    return "string" if dtype == ir.DataType.STRING else dtype.numpy().name if dtype else "unknown"


def _type(kind: Any) -> str:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return f"{'sequence' if isinstance(kind, ir.SequenceType) else 'optional'}({_type(kind.elem_type)})"
    return "unknown" if kind is None else _element(kind.dtype)


def _port(value: ir.Value) -> dict[str, Any]:
    shape = None if value.shape is None else [n if isinstance(n, int) else n.value for n in value.shape]
    return {"name": value.name, "type": _type(value.type), "shape": shape}


def _shape(sizes: list[Any] | None) -> str:
    return "any" if sizes is None else f"[{', '.join('?' if n is None else str(n) for n in sizes)}]"


def _text(facts: dict[str, Any]) -> str:
    parts = [printable("Opsets: " + ", ".join(f"{name} {n}" for name, n in facts["opsets"].items()))]
    for side in ("input", "output"):
        ports = [(x["name"], x["type"], _shape(x["shape"])) for x in facts[f"{side}s"]]
        parts.append(table([side, "type", "shape"], [], ports, _ROWS_SHOWN))
    sizes = [*facts["weight_bytes"].items(), ("in all", sum(facts["weight_bytes"].values()))]
    parts.append(table(["operator"], ["nodes"], [*facts["operators"].items()]))
    parts.append(table(["weights"], ["size"], [(name, decimal(size)) for name, size in sizes]))
    if facts["repairs"]:
        parts.append(table(["repair"], [], [[repair] for repair in facts["repairs"]], _ROWS_SHOWN))
    if unsupported := [(x["node"], x["operator"]) for x in facts["unsupported"]]:
        parts.append(table(["unsupported node", "operator"], [], unsupported, _ROWS_SHOWN))
    verdict = f"It cannot run: {facts['problem']}" if facts["problem"] else "Every node is supported."
    return "\n\n".join([*parts, printable(verdict)])
