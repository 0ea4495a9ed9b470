"""Quantize the files of a language model, on text or on what it writes itself."""

import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.generation import roles
from sonnx_q.generation.documents import texts_in
from sonnx_q.generation.feeds import Reader, Sample
from sonnx_q.generation.files import Files, find_files
from sonnx_q.generation.folders import check_new_folder, folder_like
from sonnx_q.graph.source import ModelOrPath, Source
from sonnx_q.passes.annotate import annotate
from sonnx_q.passes.inline import inline_functions
from sonnx_q.quantization.ptq.choosing import matching
from sonnx_q.quantization.ptq.discovery import find_layers
from sonnx_q.quantization.ptq.layers import WeightedNode
from sonnx_q.quantization.ptq.recipe import check_limits, choose_recipe
from sonnx_q.quantization.ptq.targets import TARGETS
from sonnx_q.runtime.feed_files import read_feeds

_logger = logging.getLogger("sonnx_q.quantize")
_WRITTEN = {"quick": 16, "normal": 32, "thorough": 128}
_MOST_READ = {"quick": 16, "normal": 64, "thorough": 256}


def means_a_folder(source: ModelOrPath, output: Any) -> bool:
    """Whether `source` is a language model's folder, or one of its files that is to become a folder."""
    if not isinstance(source, str | os.PathLike):
        return False
    if (path := Path(source)).is_dir():
        return True
    wants_folder = isinstance(output, str | os.PathLike) and Path(output).suffix.lower() != ".onnx"
    home = path.absolute().parent
    places = [home, *[home.parent] * (home.name == "onnx")]
    return wants_folder and path.is_file() and any(any(x.glob("*config.json")) for x in places)


def target_for(scheme: str, target: str | None) -> str | None:
    """genai and optimum run a folder in ONNX Runtime."""
    return target or ("onnxruntime" if scheme in TARGETS["onnxruntime"].weights else None)


def quantize_folder(
    quantize: Callable[..., Any], source: Any, scheme: str, calibration: Any, output: Any, **options: Any
) -> Any:
    """`quantize` does each file, and has the same `options`."""
    check_limits(options["max_error"], options["max_size"], calibrated=True)
    files, options["target"] = find_files(source, None), target_for(scheme, options["target"])
    asked = (options[key] for key in ("algorithm", "activations", "block_size", "target", "effort"))
    recipe = choose_recipe(scheme, True, *asked)
    if isinstance(calibration, Iterator):
        first = list(itertools.islice(calibration, 1))
        calibration = itertools.chain(first, calibration)
        calibration = list(calibration) if first and isinstance(first[0], str | os.PathLike) else calibration
    is_folder = output is not None and Path(output).suffix.lower() != ".onnx"
    if is_folder:
        check_new_folder(Path(output))
    elif len(files.names) > 1:
        raise InputError(f"the model is in {' and '.join(files.names)}, so `output` must name a folder")
    if recipe.target_name is None:
        _logger.warning("ONNX Runtime has no %s, so genai and optimum will not run the result", scheme)
    if not _layers_of(files, files.decoder):  # before any text is written
        raise InputError(f"{files.folder / files.decoder} has no float weights; is it quantized already?")
    exclusions = _exclusions(files, options.pop("exclude"))

    reader, samples = Reader(files), None
    if calibration is not None:
        samples = samples_of(reader, files, calibration, _MOST_READ[recipe.effort])
    elif recipe.steps != {"rtn"} or recipe.effort == "thorough" or options["max_error"] is not None:
        if files.encoder:
            _logger.warning("an encoder-decoder cannot write its own calibration data, and none was given")
        else:
            samples = reader.written(_WRITTEN[recipe.effort])

    def one(name: str, output: Path | None, **changed: Any) -> Any:
        data = None if name == files.embedding else reader.feeds(name, samples) if samples else calibration
        if name == files.embedding:
            changed |= {"algorithm": None, "activations": False, "max_error": None, "effort": "quick"}
        return quantize(
            files.folder / name, scheme, data, exclude=exclusions[name], output=output, **options | changed
        )

    if not is_folder:
        return one(files.decoder, output)
    room, decoders = options["max_size"], [x for x in (files.first_decoder, files.decoder) if x]
    embeddings = room is not None if options["embeddings"] is None else options["embeddings"]
    with folder_like(files, Path(output)) as draft:
        for name in filter(None, [files.encoder, files.embedding]):
            layers = _layers_of(files, name)
            excluded = (
                {x for pattern in exclusions[name] for x in matching(layers, pattern)} if layers else ()
            )
            if any((embeddings or not x.is_table) and x.name not in excluded for x in layers):
                one(name, draft / name, max_size=None, embeddings=embeddings)
        for done, name in enumerate(decoders):
            spent = sum(path.stat().st_size for path in draft.rglob("*.onnx*"))
            if room is not None and spent >= room:
                raise InputError(f"max_size is out of reach: the files before {name} take {spent} bytes")
            one(name, draft / name, max_size=room and (room - spent) // (len(decoders) - done))
    return Path(output)


def samples_of(reader: Reader, files: Files, data: Any, most: int) -> list[Sample] | None:
    """From text, or from the feeds of an encoder. None for the feeds of a decoder that is one file."""
    if texts := texts_in(data):
        rows = reader.windows(texts)
    elif files.encoder:
        encoder = Source(files.folder / files.encoder).model(inner_types=False)
        name = next(str(x.name) for x in encoder.graph.inputs if x.name not in roles.MASKS)
        rows = [np.array(row) for feed in read_feeds(data, encoder, "calibration") for row in feed[name]]
    elif len(files.names) > 1:
        raise InputError("the model is in several files, so its calibration must be text")
    else:
        return None
    if len(rows) > most > 1:
        _logger.warning("of the %d sequences in the data, %d at even steps are used", len(rows), most)
    return reader.of_inputs([rows[i] for i in np.unique(np.linspace(0, len(rows) - 1, most, dtype=int))])


def _layers_of(files: Files, name: str) -> list[WeightedNode]:
    inline_functions(model := Source(files.folder / name).model())
    annotate(model)
    return find_layers(model)


def _exclusions(files: Files, patterns: Iterable[str]) -> dict[str, list[str]]:
    """For each file, the patterns that match in it. One that matches nowhere is left to fail in all."""
    patterns = [patterns] if isinstance(patterns, str) else list(patterns)
    found: dict[str, list[str]] = {name: [] for name in files.names}
    for name in files.names if patterns and len(found) > 1 else ():
        layers = _layers_of(files, name)
        for pattern in patterns:
            with suppress(InputError):
                found[name] += [pattern] * bool(layers and matching(layers, pattern))
    idle = [x for x in patterns if not any(x in own for own in found.values())]
    return {name: own + idle for name, own in found.items()}
