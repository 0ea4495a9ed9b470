"""`sonnx-q compare`."""

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sonnx_q.cli.inspection import weight_bytes
from sonnx_q.cli.quantizing import Data
from sonnx_q.cli.terminal import Result
from sonnx_q.cli.timing import conditions, time_runs
from sonnx_q.generation.feeds import decoder_file, with_text_as_feeds
from sonnx_q.graph.files import check_destination, replacing
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.graph.source import Source
from sonnx_q.report.comparison import compare, in_float_type
from sonnx_q.report.matching import match_ports
from sonnx_q.report.page import Cost, page
from sonnx_q.sonnx.rep import Rep


def compare_files(
    original: Path, changed: Path, paths: Sequence[Path], batch_size: int | None, html: Path | None
) -> Result:
    if html:
        check_destination(html, ".html", [original, changed])
    files = [Path(str(decoder_file(path))) for path in (original, changed)]
    model, data = Source(files[0]).model(inner_types=False), Data(paths, batch_size)
    found = compare(original, changed, data.for_model(files[0]))
    if html:
        inputs = next(with_text_as_feeds(original, model, data.for_model(files[0])))
        ordered = {str(x.name): inputs[str(x.name)] for x in model.graph.inputs if not x.is_initializer()}
        before, after = (_cost(path, ordered) for path in files)
        with replacing(html) as file:
            file.write(page(found, before, after, conditions()).encode())
    return Result(json.loads(found.to_json()), found.table())


def _cost(path: Path, feed: Mapping[str, Any]) -> Cost:
    """`feed` is the original's, in the order of its inputs."""
    model = (source := Source(path)).model(inner_types=False)
    types = {str(x.name): dtype_of(x) for x in model.graph.inputs if not x.is_initializer()}
    names = match_ports(list(feed), list(types), "inputs")
    inputs = {name: in_float_type(feed[old], types[name]) for name, old in names.items()}
    return Cost(path.name, weight_bytes(model).total(), statistics.median(time_runs(Rep(source), inputs)))
