"""Train a file at another batch size than the one that it was exported with."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array, is_float
from sonnx_q.runtime.feeds import Port

_MOST_DIFFERENCE = 0.1
"""Between a sample's results alone and in a batch. Rounding by the batch's range may cause a few percent."""


class Resized(NamedTuple):
    declared: int
    given: int

    def port(self, port: Port, shape: Sequence[int]) -> Port:
        """The declaration, with the given size wherever that stands in the place of the declared one."""
        if port.shape is None or len(shape) != len(port.shape):
            return port
        sizes = [n if (m, n) == self else m for m, n in zip(port.shape, shape, strict=True)]
        return Port(ir.Value(name=port.name, type=port.type, shape=ir.Shape(sizes)))

    def target(self, shape: Sequence[int], target: Array) -> Array:
        """For a Reshape into whose first size the exporter has baked the batch size."""
        if target.size == 0 or target[0] <= 0 or target[0] % self.declared:
            return target
        is_batch = target[0] == self.declared and shape[:1] == (self.given,)
        is_in_proportion = (target > 0).all() and np.prod(shape) * self.declared == target.prod() * self.given
        first = target[0] // self.declared * self.given
        return np.array([first, *target[1:]]) if is_batch or is_in_proportion else target

    def refusal(self, reason: object) -> InputError:
        return InputError(
            f"the file was exported for batches of {self.declared}, "
            f"and its graph cannot take {self.given}: {reason}"
        )

    def last_samples(self, ports: Mapping[str, Port], feed: Mapping[str, Any]) -> dict[str, Any]:
        """A batch of the declared size."""
        chosen, samples = np.arange(-self.declared, 0) % self.given, dict(feed)
        for name, x in feed.items():
            for axis, sizes in enumerate(zip(ports[name].shape or (), np.shape(x), strict=False)):
                samples[name] = samples[name].take(chosen, axis) if sizes == self else samples[name]
        return samples

    def check(self, name: str, whole: Any, part: Any) -> None:
        """That an output is, for the last samples, what the file gives them at its own batch size."""
        if not isinstance(whole, np.ndarray) or whole.ndim == 0:
            return
        axes = [
            axis for axis, sizes in enumerate(zip(part.shape, whole.shape, strict=False)) if sizes == self
        ]
        if not axes and whole.shape == part.shape and part.shape[0] == self.declared:
            raise self.refusal(f"its output {name!r} keeps the shape {whole.shape}")
        if len(axes) == 1 and is_float(whole.dtype):
            same = whole.take(np.arange(-self.declared, 0) % self.given, axes[0]).astype(float)
            if same.shape != part.shape or np.linalg.norm(same - part) > _MOST_DIFFERENCE * np.linalg.norm(
                same
            ):
                raise self.refusal(f"it mixes the samples in its output {name!r}")


def resized(port: Port | None, given: Any) -> Resized | None:
    """By the first axis of a model's first input."""
    declared, shape = port and port.size(0), getattr(given, "shape", ())
    if port is None or not declared or not shape or shape[0] in (0, declared):
        return None
    return Resized(declared, shape[0]) if len(shape) == len(port.shape or ()) > 1 else None


def open_batch_axis(graph: ir.Graph) -> None:
    """So that no decomposition counts on its size."""
    inputs = [x for x in graph.inputs if x.const_value is None and x.shape is not None and len(x.shape) > 1]
    sizes = [x.shape[0] for x in inputs if x.shape]
    for x, size in zip(inputs, sizes, strict=True):
        if x.shape and size == sizes[0]:
            x.shape = ir.Shape([None, *x.shape[1:]])
