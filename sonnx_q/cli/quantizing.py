"""`sonnx-q quantize`."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rich.filesize import decimal

from sonnx_q.cli.checking import check_in_target
from sonnx_q.cli.inspection import weight_bytes
from sonnx_q.cli.peers import Feed
from sonnx_q.cli.terminal import Result, with_flags
from sonnx_q.errors import InputError
from sonnx_q.generation.documents import texts_in
from sonnx_q.generation.feeds import Reader, Sample
from sonnx_q.generation.files import Files, find_files
from sonnx_q.graph.source import Source
from sonnx_q.quantization.ptq.api import quantize
from sonnx_q.quantization.ptq.language import means_a_folder, quantize_folder, samples_of, target_for
from sonnx_q.report.matching import RECORD
from sonnx_q.report.text import printable
from sonnx_q.runtime.feed_files import FeedFiles
from sonnx_q.runtime.random_feeds import random_feeds

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_OPEN_SIZE, _TOKENS_CHECKED = 32, 64


class Data(NamedTuple):
    paths: Sequence[Path]
    batch_size: int | None

    @property
    def is_text(self) -> bool:
        return all(path.exists() for path in self.paths) and bool(texts_in(self.paths))

    def for_model(self, path: Path) -> Any:
        if self.is_text or not self.paths:
            return list(self.paths) or None
        return FeedFiles(self.paths, Source(path).model(inner_types=False), self.batch_size).inputs()


def bytes_in(size: str | None) -> int | None:
    if size is None:
        return None
    if (found := _SIZE.fullmatch(size.strip())) is None:
        raise InputError(f"--max-size is {size!r}; expected a size such as 92MB, 1.5GiB or 400000")
    power = " kmgt".index((found[2] or " ").lower())
    return int(Decimal(found[1]) * (1024 if found[3] else 1000) ** power)


def quantize_any(
    model: str, file: str | None, data: Data, output: Path, checks: bool, **options: Any
) -> Result:
    path, files = Path(model), None
    is_on_hub = not path.exists() and path.suffix.lower() != ".onnx"
    if file or is_on_hub or data.is_text or means_a_folder(path, output):
        files = find_files(model, file)
        path = path if path.is_file() else files.folder / files.decoder
    is_folder = files is not None and output.suffix.lower() != ".onnx"
    source = Path(model) if Path(model).is_dir() and not file else path
    is_language_model = bool(file) or is_on_hub or means_a_folder(source, output)
    if is_language_model:
        options["target"] = target_for(options["scheme"], options["target"])
    first = files.folder / files.encoder if files and files.encoder and is_folder else path
    run = partial(quantize_folder, quantize) if is_language_model else quantize
    run(source, calibration=data.for_model(first), output=output, **options)

    pairs = (
        [(files.folder / name, output / name) for name in files.names]
        if files and is_folder
        else [(path, output)]
    )
    results = [_described(*pair) for pair in pairs]
    if checks and options["target"]:
        feeds = _of_language_model(files, data, first, pairs) if files else [_of_any_model(path, data)]
        for index, (pair, found) in enumerate(zip(pairs, feeds, strict=True)):
            check, (facts, text) = check_in_target(options["target"], *pair, *found), results[index]
            results[index] = Result(facts | {"check": check.facts}, f"{text}\n\n{check.text}")
    others = {"others": [x.facts for x in results[1:]]} if results[1:] else {}
    return Result(results[0].facts | others, "\n\n".join(x.text for x in results))


def _described(original: Path, written: Path) -> Result:
    sources = {path: Source(path) for path in (original, written)}
    before, after = (
        [path, *(path.parent / x for x in sorted(sources[path].external_locations()))]
        for path in (original, written)
    )
    models = [sources[path].model(inner_types=False) for path in (original, written)]
    sizes = [sum(file.stat().st_size for file in files) for files in (before, after)]
    weights = [weight_bytes(model).total() for model in models]
    record = json.loads(models[1].metadata_props.get(RECORD, "{}"))
    facts = record | {
        "files": [str(file) for file in after],
        "file_bytes": {"before": sizes[0], "after": sizes[1]},
        "weight_bytes": {"before": weights[0], "after": weights[1]},
    }
    lines = [f"Wrote {' and '.join(facts['files'])}: {decimal(sizes[1])}, from {decimal(sizes[0])}."]
    if record:
        formats = " and ".join(f"{count} to {name}" for name, count in record["formats"].items())
        lines.append(f"Quantized by {record['algorithm']}; layers: {formats or 'none'}.")
    if "float_inputs" in record:
        lines.append(f"Layers whose inputs stay in float: {len(record['float_inputs'])}.")
    reasons = Counter(record.get("left_wide", {}).values())
    lines += [f"Left wide: {count}, because {with_flags(reason)}." for reason, count in reasons.items()]
    return Result(facts, "\n".join(map(printable, lines)))


def _of_any_model(path: Path, data: Data) -> tuple[Feed | None, Feed | None]:
    """The first feed, or random inputs."""
    inputs = [x for x in Source(path).model(inner_types=False).graph.inputs if not x.is_initializer()]
    feed = None
    with suppress(InputError):
        feed = next(data.for_model(path) or random_feeds(inputs, _OPEN_SIZE))
    return feed, feed


def _of_language_model(
    files: Files, data: Data, first: Path, pairs: Sequence[tuple[Path, Path]]
) -> Iterator[tuple[Feed | None, Feed | None]]:
    """For each file: a sequence, and one token to time."""
    reader, given = Reader(files, _TOKENS_CHECKED), data.for_model(first)
    samples = samples_of(reader, files, given, 1) if given else None if files.encoder else reader.written(1)
    for original, _ in pairs:
        name = next(name for name in files.names if (files.folder / name).samefile(original))
        if not samples:
            yield (None, None) if files.encoder else _of_any_model(original, data)
            continue
        feeds = list(reader.feeds(name, samples))
        token = (
            list(reader.feeds(name, [Sample(samples[0].ids[:1], samples[0].source)]))
            if len(feeds) == 1
            else []
        )
        yield feeds[0], (token or feeds)[-1]
