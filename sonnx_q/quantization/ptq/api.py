"""`quantize`: check the request, choose the layers, and run the pipeline."""

import json
import logging
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from fnmatch import fnmatchcase
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32
from sonnx_q.graph.save import to_proto
from sonnx_q.graph.source import ModelOrPath, Source
from sonnx_q.passes.annotate import annotate
from sonnx_q.passes.inline import inline_functions
from sonnx_q.passes.raise_opset import raise_opset
from sonnx_q.quantization.ptq.budget import Budget
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.folding import remove_identities
from sonnx_q.quantization.ptq.layers import WeightedNode, find_layers
from sonnx_q.quantization.ptq.lowering import lower
from sonnx_q.quantization.ptq.pipeline import quantize_layers
from sonnx_q.quantization.ptq.recipe import Recipe, choose_recipe
from sonnx_q.report.matching import RECORD
from sonnx_q.report.progress import Tracker
from sonnx_q.runtime.feed_files import read_feeds

_logger = logging.getLogger("sonnx_q.quantize")


def quantize(
    model_or_path: ModelOrPath,
    scheme: str,
    calibration: Any = None,
    *,
    algorithm: str | None = None,
    exclude: Iterable[str] = (),
    activations: bool | Literal["dynamic"] | None = None,
    block_size: int | None = None,
    embeddings: bool = False,
    target: str | None = None,
    max_error: float | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> onnx.ModelProto:
    """A Q/DQ copy of a model in "int8", "fp8", "int4", "nvfp4" or "mxfp4".

    `calibration` is an iterable of feeds, read once, or the path of a data file or folder.
    `algorithm` joins steps with "+": "awq" or "smoothquant";
    "rtn" or "gptq"; "bias_correction"; "minmax", "percentile", "entropy" or "mse".
    `exclude` holds names or glob patterns of nodes, weights, outputs or operator types to leave wide.
    `activations` defaults to True for the 8-bit schemes only; "dynamic" is int8 without calibration.
    `embeddings` quantizes Gather tables too.
    `target` is "onnxruntime", "openvino" or "tensorrt". `max_error` bounds each output's relative L2 error
    on the calibration data, by keeping layers wide. `executor` runs the calibration work. `progress`
    defaults to whether stderr is a terminal. What was done is in the metadata, under "sonnx_q.quantize".
    """
    recipe = choose_recipe(scheme, calibration is not None, algorithm, activations, block_size, target)
    if max_error is not None and not (isinstance(max_error, Real) and max_error >= 0):
        raise InputError(f"max_error is {max_error!r}; expected a relative error of at least 0, such as 0.05")
    if max_error is not None and calibration is None:
        raise InputError("max_error needs `calibration`, an iterable of feeds, to measure the error on")
    if executor is not None and not isinstance(executor, Executor):
        raise InputError(
            f"executor is a {type(executor).__name__}; expected a concurrent.futures.Executor, "
            "such as a Dask client's get_executor()"
        )
    model = Source(model_or_path).model()
    inline_functions(model)
    remove_identities(model.graph)
    annotate(model)
    layers = _chosen(list(find_layers(model, embeddings)), exclude, recipe)
    names, has_halves = [x.name for x in layers], any(x.weight.dtype != FLOAT32 for x in layers)
    raise_opset(model, recipe.opset(has_halves))
    record: dict[str, Any] = {"scheme": scheme, "algorithm": recipe.algorithm}
    with _spooled(model, calibration, executor) as data, Tracker(progress) as tracker:
        if data is None or max_error is None:
            quantized = quantize_layers(model, set(names), recipe, data, tracker)
        else:
            fit = Budget(model, names, recipe, data, tracker).meet(max_error)
            quantized, record = fit.model, record | {"kept_wide": list(fit.kept), "error": fit.error}
            if fit.kept:
                kept = ", ".join(fit.kept)
                _logger.warning(
                    "error %.3g with %d of %d layers kept wide: %s",
                    fit.error,
                    len(fit.kept),
                    len(names),
                    kept,
                )
        if data is not None and data.unreached:
            record["uncalibrated"] = list(data.unreached)
            _logger.warning(
                "no calibration feed reaches these layers, so nothing was measured for them: %s",
                ", ".join(data.unreached),
            )
    lower(quantized, recipe)
    quantized.metadata_props[RECORD] = json.dumps(record)
    return to_proto(quantized)


def _chosen(layers: list[WeightedNode], exclude: Iterable[str], recipe: Recipe) -> list[WeightedNode]:
    if not layers:
        raise InputError(
            "the model has no MatMul, Gemm, Conv or ConvTranspose with a constant float32, float16 or "
            "bfloat16 weight; is it quantized already?"
        )
    left = set(layers)
    for pattern in [exclude] if isinstance(exclude, str) else exclude:
        if not (matches := {layer for layer in layers if _matches(layer, str(pattern))}):
            raise InputError(
                f"exclude {pattern!r} matches no layer; layers have names such as {layers[0].name!r}"
            )
        left -= matches
    if unfit := [layer for layer in layers if layer in left and not _takes_blocks(layer, recipe)]:
        names = ", ".join(layer.name for layer in unfit)
        _logger.warning("left wide, because blocks of %d do not suit them: %s", recipe.block_size, names)
    if not (left := left - {*unfit}):
        raise InputError("no layer is left to quantize: each is excluded, or unsuited to the block size")
    for layer in layers:
        if layer in left and not np.isfinite(layer.weight).all():
            raise InputError(
                f"weight {layer.root.name!r} of {layer.name!r} holds NaN or infinity; exclude it"
            )
    return [layer for layer in layers if layer in left]


def _matches(layer: WeightedNode, pattern: str) -> bool:
    names = layer.name, layer.node.op_type, str(layer.root.name), str(layer.node.outputs[0].name)
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def _takes_blocks(layer: WeightedNode, recipe: Recipe) -> bool:
    if not recipe.block_size:
        return True
    k, target = layer.layout.shape[layer.layout.k_axis], recipe.target
    fits = k > 1 if target.ragged_blocks else k % recipe.block_size == 0  # or a scale for each weight
    return fits and layer.node.op_type in target.blocked_ops


@contextmanager
def _spooled(model: ir.Model, feeds: Any, executor: Executor | None) -> Iterator[Calibration | None]:
    if feeds is None:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="sonnx_q-") as folder:
        yield Calibration(read_feeds(feeds, model, "calibration"), Path(folder), executor)
