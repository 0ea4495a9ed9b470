"""`quantize`: check the request, choose the layers, and run the pipeline."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32
from sonnx_q.generation.feeds import with_text_as_feeds
from sonnx_q.graph.files import check_destination
from sonnx_q.graph.model_files import save_model
from sonnx_q.graph.save import to_proto
from sonnx_q.graph.source import ModelOrPath, Source
from sonnx_q.graph.spool import Spool
from sonnx_q.passes.annotate import annotate
from sonnx_q.passes.debugging_notes import drop_debugging_notes
from sonnx_q.passes.inline import inline_functions
from sonnx_q.passes.raise_opset import raise_opset
from sonnx_q.quantization.ptq.allocation import within_size
from sonnx_q.quantization.ptq.budget import error_of, within_error
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.choosing import choose_layers
from sonnx_q.quantization.ptq.folding import remove_identities
from sonnx_q.quantization.ptq.language import means_a_folder, quantize_folder
from sonnx_q.quantization.ptq.notes import warn_of
from sonnx_q.quantization.ptq.pipeline import Pipeline, Result
from sonnx_q.quantization.ptq.recipe import check_limits, choose_recipe
from sonnx_q.report.progress import Tracker
from sonnx_q.runtime.feed_files import read_feeds


def quantize(
    model_or_path: ModelOrPath,
    scheme: str,
    calibration: Any = None,
    *,
    algorithm: str | None = None,
    exclude: Iterable[str] = (),
    activations: bool | Literal["dynamic"] | None = None,
    block_size: int | None = None,
    embeddings: bool | None = None,
    target: str | None = None,
    max_error: float | None = None,
    max_size: float | None = None,
    effort: str = "normal",
    output: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> Any:
    """A Q/DQ copy of a model. What was done is in its metadata, under "sonnx_q.quantize".

    See docs/quantization.md, and docs/language-quantization.md for folders.

    Args:
        model_or_path: A float model. A language model may be a folder.
        scheme: "int8", "fp8", "int4", "nvfp4" or "mxfp4".
        calibration: An iterable of feeds, read once, or the path of a data file or folder. A language model
            takes strings and text files too, and without any, a folder's model writes its own.
        algorithm: Steps joined by "+", at most one of each group: "awq" or "smoothquant"; "rtn" or "gptq";
            "bias_correction"; "minmax", "percentile", "entropy" or "mse".
        exclude: Names or glob patterns of nodes, weights, outputs or operator types to leave wide.
        activations: Quantize them too: by default for the 8-bit schemes only. "dynamic" is int8 without
            calibration.
        block_size: How many weights share a scale, in a 4-bit scheme.
        embeddings: Quantize lookup tables too: by default only under `max_size`.
        target: "onnxruntime", "openvino" or "tensorrt", to write the forms that it runs.
        max_error: Bounds each output's relative L2 error on the calibration data, by widening layers.
        max_size: Bounds the file's bytes, and gives each weight 4 or 8 bits.
        effort: "quick", "normal" or "thorough", which also tunes the result.
        output: A file to write a model of any size to, or a folder for a language model.
        executor: Runs the calibration work.
        progress: Show bars: by default if stderr is a terminal.

    Returns:
        An `onnx.ModelProto` or, with `output`, its `Path`.

    Raises:
        InputError: If calibration data is needed and missing or does not fit, a pattern matches no layer, or
            a bound is out of reach.

    Example:
        >>> small = sonnx_q.quantize("model.onnx", "int8", feeds)
        >>> sonnx_q.compare("model.onnx", small, feeds).error < 0.05
        True
    """
    if means_a_folder(model_or_path, output):
        if not isinstance(output, str | os.PathLike | None):
            raise InputError(f"output is a {type(output).__name__}; expected the name of a folder to write")
        return quantize_folder(
            quantize,
            model_or_path,
            scheme,
            calibration,
            output,
            algorithm=algorithm,
            exclude=exclude,
            activations=activations,
            block_size=block_size,
            embeddings=embeddings,
            target=target,
            max_error=max_error,
            max_size=max_size,
            effort=effort,
            executor=executor,
            progress=progress,
        )
    recipe = choose_recipe(
        scheme, calibration is not None, algorithm, activations, block_size, target, effort
    )
    check_limits(max_error, max_size, calibration is not None)
    _check_means(model_or_path, output, executor)
    model = Source(model_or_path).model()
    calibration = with_text_as_feeds(model_or_path, model, calibration)
    inline_functions(model)
    remove_identities(model.graph)
    drop_debugging_notes(model)
    annotate(model)
    is_sized = max_size is not None
    layers, left_wide = choose_layers(
        model, exclude, is_sized if embeddings is None else embeddings, None if is_sized else recipe
    )
    narrowest = recipe.in_4_bits(()) if is_sized else recipe
    raise_opset(model, narrowest.opset(has_halves=any(layer.dtype != FLOAT32 for layer in layers)))
    with _spooled(model, calibration, executor) as data, Tracker(progress) as tracker:
        pipeline = Pipeline(model, {layer.name for layer in layers}, left_wide, recipe, data, tracker)
        result = _within(pipeline, max_error, max_size)
    warn_of(result.notes)
    if output is None:
        return to_proto(result.recorded())
    return save_model(result.recorded(), Path(output))[0]


def _within(pipeline: Pipeline, max_error: float | None, max_size: float | None) -> Result:
    plan = dict.fromkeys(pipeline.layers, pipeline.recipe)
    if max_size is None:
        return pipeline.finished(plan) if max_error is None else within_error(pipeline, plan, max_error)
    result = within_size(pipeline, plan, int(max_size))
    if max_error is not None:
        result.notes.error = error = error_of(pipeline, result)
        if not error <= max_error:
            raise InputError(
                f"max_error {max_error} is out of reach: within max_size, the error is {error:.3g}"
            )
    return result


def _check_means(source: Any, output: Any, executor: Any) -> None:
    if executor is not None and not isinstance(executor, Executor):
        raise InputError(
            f"executor is a {type(executor).__name__}; expected a concurrent.futures.Executor, "
            "such as a Dask client's get_executor()"
        )
    if output is not None:
        if not isinstance(output, str | os.PathLike):
            raise InputError(f"output is a {type(output).__name__}; expected the name of a file to write")
        check_destination(
            Path(output), ".onnx", [Path(source)] if isinstance(source, str | os.PathLike) else []
        )


@contextmanager
def _spooled(model: ir.Model, feeds: Any, executor: Executor | None) -> Iterator[Calibration | None]:
    if feeds is None:
        yield None
        return
    with Spool() as spool:
        yield Calibration(read_feeds(feeds, model, "calibration"), spool, executor)
