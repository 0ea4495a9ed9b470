"""Run a model on the calibration data, and say which of its outputs count."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx_ir as ir

from sonnx_q.formats.dtypes import is_float_tensor
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.running import Runner
from sonnx_q.report.outputs import are_logits


def outputs_of(model: ir.Model, data: Calibration, numbers: Iterable[int]) -> Iterator[list[Any]]:
    """For the feeds with these numbers."""
    run = Runner(model.clone())
    return (run(data.feed(number), number) for number in numbers)


def logits_among(graph: ir.Graph, outputs: list[Any]) -> list[int]:
    """The positions of the outputs whose softmax is what their user wants."""
    return [i for i, y in enumerate(outputs) if are_logits(str(graph.outputs[i].name), y)]


def judged_among(graph: ir.Graph, outputs: list[Any]) -> list[int]:
    """The logits if there are any, since the rest are then caches or by-products. Else all float tensors."""
    return logits_among(graph, outputs) or [i for i, y in enumerate(outputs) if is_float_tensor(y) and y.size]
