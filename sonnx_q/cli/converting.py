"""`sonnx-q autocast`."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import onnx
import onnx_ir as ir
from rich.filesize import decimal

from sonnx_q.autocast import convert_to_mixed_precision
from sonnx_q.cli.inspection import weight_bytes
from sonnx_q.cli.terminal import Result
from sonnx_q.errors import InputError
from sonnx_q.graph.edit import DERIVED_FROM
from sonnx_q.graph.files import check_destination
from sonnx_q.graph.model_files import save_model
from sonnx_q.graph.nodes import nodes_of
from sonnx_q.graph.source import Source
from sonnx_q.passes.inline import inline_functions
from sonnx_q.report.progress import Tracker
from sonnx_q.report.text import printable, table
from sonnx_q.runtime.feed_files import FeedFiles

_REASONS_SHOWN = 15


def autocast_file(
    path: Path,
    paths: Sequence[Path],
    batch_size: int | None,
    output: Path,
    low_type: str,
    keep_io_types: bool,
    data_max: float,
    exclude: Sequence[str],
) -> Result:
    check_destination(output, ".onnx", [path])
    model, reasons = Source(path).model(inner_types=False), dict[str, str]()
    data = FeedFiles(paths, model, batch_size)
    with Tracker(None) as tracker:
        converted = convert_to_mixed_precision(
            path,
            low_type,
            keep_io_types,
            tracker.track(data.inputs(), "measuring") if paths else None,
            data_max,
            nodes_to_exclude=[f"{re.escape(name)}$" for name in _matching(model.clone(), exclude)],
            reasons=reasons,
        )
    saved = _saved(model, converted, output)
    kept = [table(["stays float32", "why"], [], [*reasons.items()], _REASONS_SHOWN)] if reasons else []
    return Result({"type": low_type, "kept_wide": reasons} | saved.facts, "\n\n".join([*kept, saved.text]))


def _matching(model: ir.Model, patterns: Sequence[str]) -> list[str]:
    """The nodes whose name or operator type fits a pattern, as `quantize` reads patterns."""
    inline_functions(model)
    nodes, found = nodes_of(model.graph), []
    for pattern in patterns:
        names = [
            str(node.name)
            for node in nodes
            if any(x == pattern or fnmatchcase(x, pattern) for x in (str(node.name), node.op_type))
            or any(name == pattern for name, _ in node.meta.get(DERIVED_FROM, ()))
        ]
        if not names:
            raise InputError(f"--exclude {pattern!r} matches no node's name or operator type")
        found += names
    return found


def _saved(original: ir.Model, converted: onnx.ModelProto, output: Path) -> Result:
    before = weight_bytes(original).total()
    after = weight_bytes(Source(converted).model(inner_types=False)).total()
    files = [str(file) for file in save_model(converted, output)]
    text = f"Wrote {' and '.join(files)}. Weights went from {decimal(before)} to {decimal(after)}."
    return Result({"files": files, "weight_bytes": {"before": before, "after": after}}, printable(text))
