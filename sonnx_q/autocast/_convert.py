"""Choose the nodes that can be narrowed safely, and narrow them."""

import math
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from sonnx_q.autocast._casts import Caster
from sonnx_q.autocast._plan import Plan, has_a_precision, plan_for
from sonnx_q.autocast._prepare import lineages, names_in, prepare
from sonnx_q.autocast._ranges import Range, measure
from sonnx_q.autocast._select import Limits, Matcher, limit_of, rule_of
from sonnx_q.autocast._sizes import nodes_on_sizes
from sonnx_q.autocast._types import LARGEST_FLOAT16, log, low_type
from sonnx_q.errors import InputError
from sonnx_q.graph.save import to_proto
from sonnx_q.graph.source import ModelOrPath, Source
from sonnx_q.runtime.feed_files import read_feeds

_MIN_OPSET = {"fp16": 13, "bf16": 22}


def convert_to_mixed_precision(
    model_or_path: ModelOrPath | None = None,
    low_precision_type: str = "fp16",
    keep_io_types: bool = False,
    calibration_data: Any = None,
    data_max: float | None = 512,
    init_max: float | None = 65504,
    *,
    nodes_to_exclude: Collection[str] | None = None,
    op_types_to_exclude: Collection[str] | None = None,
    nodes_to_include: Collection[str] | None = None,
    op_types_to_include: Collection[str] | None = None,
    max_depth_of_reduction: int | None = None,
    custom_rule: Any = None,
    init_conversion_max_bytes: int | None = None,
    custom_ops: Collection[str] | None = None,
    opset: int | None = None,
    reasons: MutableMapping[str, str] | None = None,
    onnx_path: ModelOrPath | None = None,
    providers: Sequence[str] | None = None,
    trt_plugins: Sequence[str] | None = None,
) -> onnx.ModelProto:
    """A copy of a model in which each node that no rule excludes is float16 or bfloat16.

    docs/autocast.md has the rules.

    Args:
        model_or_path: A float32 model.
        low_precision_type: "fp16" or "bf16".
        keep_io_types: Keep the inputs and outputs float32.
        calibration_data: Feeds to measure ranges on, as for `quantize`. By default random ones.
        data_max: A node whose inputs or outputs pass this magnitude stays float32. None skips the run.
        init_max: The same for its constants.
        nodes_to_exclude: Regular expressions, matched at the start of a name, for nodes that stay float32.
        op_types_to_exclude: Operator types that do.
        nodes_to_include: Regular expressions for nodes to convert in spite of exclusions and limits.
        op_types_to_include: Operator types to convert in spite of them.
        max_depth_of_reduction: A node with more terms in one sum stays float32.
        custom_rule: A function of a NodeProto, or an object with one as `check`. True excludes the node.
        init_conversion_max_bytes: A larger constant stays float32, and is cast at run time.
        custom_ops: Operator types to convert as custom ones: all their float32 inputs and outputs.
        opset: The lowest of the result. By default 13, or 22 for "bf16".
        reasons: Receives the name of each node that stays float32, and why.
        onnx_path: ModelOpt's name for `model_or_path`.
        providers: Not used: sonnx_q measures the ranges.
        trt_plugins: With any, unknown operators count as TensorRT's plugins. Nothing is loaded.

    Example:
        >>> reasons = {}
        >>> half = autocast.convert_to_mixed_precision(
        ...     "model.onnx", calibration_data=feeds, op_types_to_exclude=["Relu"], reasons=reasons
        ... )
        >>> sonnx_q.prepare(half).outputs[0].type, len(reasons)
        ('tensor(float16)', 1)
    """
    source = onnx_path if model_or_path is None else model_or_path
    if source is None or (onnx_path is not None and model_or_path is not None):
        raise InputError("expected one model, as model_or_path or under its other name, onnx_path")
    low = low_type(low_precision_type)
    caster = Caster(low, keep_io_types, init_conversion_max_bytes)
    excluded = Matcher(nodes_to_exclude, op_types_to_exclude, "exclude")
    included = Matcher(nodes_to_include, op_types_to_include, "include")
    own_rule = rule_of(custom_rule)
    data_max, init_max = limit_of(data_max, "data_max"), limit_of(init_max, "init_max")
    max_depth = limit_of(max_depth_of_reduction, "max_depth_of_reduction")
    custom_ops = names_in(custom_ops, "custom_ops")

    model = Source(source).model()
    prepare(model, opset or _MIN_OPSET[low_precision_type], custom_ops, bool(trt_plugins))
    feeds = None if calibration_data is None else read_feeds(calibration_data, model, "calibration_data")
    needs_run = data_max < math.inf or (max_depth < math.inf and feeds is not None)
    ranges = measure(model, feeds) if needs_run else {}
    limits = Limits(low, ranges, data_max, init_max, max_depth)
    decisions: dict[ir.Node, Plan | str] = {}
    on_sizes = nodes_on_sizes(model.graph)
    for node, lineage in lineages(model.graph):
        limits.follow(node)
        if has_a_precision(node):
            decisions[node] = plan_for(node, low, model.opset_imports, custom_ops)
            if isinstance(decisions[node], Plan) and not included.match(lineage):
                reason = excluded.match(lineage) or own_rule(node) or limits.objection(node)
                if reason is None and node in on_sizes:
                    reason = "it computes with sizes, which must stay exact"
                decisions[node] = reason or decisions[node]
    if low == ir.DataType.FLOAT16 and not keep_io_types:
        _warn_of_overflow(model.graph, ranges)
    caster.apply(model.graph, {node: plan for node, plan in decisions.items() if isinstance(plan, Plan)})
    result = to_proto(model)

    for node, decision in decisions.items():
        if isinstance(decision, str) and node.graph is not None:
            log.info("%s stays in float32: %s", node.name, decision)
            if reasons is not None:
                reasons[str(node.name)] = decision
    return result


def _warn_of_overflow(graph: ir.Graph, ranges: Mapping[str, Range]) -> None:
    for name in (str(value.name) for value in (*graph.inputs, *graph.outputs)):
        if name in ranges and (absmax := ranges[name].absmax) > LARGEST_FLOAT16:
            log.warning("%r reaches %g, which overflows float16; use keep_io_types=True", name, absmax)
