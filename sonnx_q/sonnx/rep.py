"""A model that is ready to run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx.backend.base

from sonnx_q.eager.tensor import Tensor, constant
from sonnx_q.finetune.imported import ImportedGraph
from sonnx_q.graph.signature import Metadata, ValueInfo, metadata_of
from sonnx_q.graph.source import ModelOrPath, Source
from sonnx_q.runtime.executable import Executable
from sonnx_q.runtime.feeds import by_name
from sonnx_q.runtime.profile import Profile
from sonnx_q.sonnx import bridge


class Outputs(tuple[Any, ...]):
    """A run's results, as a tuple that takes names too.

    Example:
        >>> outputs = sonnx_q.run_model("model.onnx", [x])
        >>> outputs["y"] is outputs[0]
        True
    """

    _names: Sequence[str]

    def __new__(cls, values: Sequence[Any], names: Sequence[str] = ()) -> "Outputs":
        outputs = super().__new__(cls, values)
        outputs._names = names
        return outputs

    def __getitem__(self, key: Any) -> Any:
        """The result at the position `key`, or of that name. An unknown name raises KeyError."""
        if isinstance(key, str) and key not in self._names:
            raise KeyError(f"no output is named {key!r}; there are {', '.join(self._names)}")
        return super().__getitem__(self._names.index(key) if isinstance(key, str) else key)


class Rep(onnx.backend.base.BackendRep):
    """What `prepare` returns. It may be run from several threads, pickled, and used after `fork`.

    Attributes:
        input_names: Those that a run needs, in order.
        output_names: Those of its results.

    Example:
        >>> rep = sonnx_q.prepare("model.onnx")
        >>> rep.input_names, rep.output_names
        (('x',), ('y',))
        >>> [y] = rep.run([x])
    """

    def __init__(
        self, model: ModelOrPath | Source, threads: int | None = None, precision: str = "exact"
    ) -> None:
        self._source = model if isinstance(model, Source) else Source(model)
        self._threads, self._precision = threads, precision
        self._executable = Executable(self._source, threads, precision)
        self._ports = self._executable.ports
        self.input_names, self.output_names = self._executable.input_names, self._executable.output_names
        self._on_tape: ImportedGraph | None = None

    @property
    def inputs(self) -> tuple[ValueInfo, ...]:
        """A `ValueInfo` for each input that a run needs."""
        return self._executable.inputs

    @property
    def outputs(self) -> tuple[ValueInfo, ...]:
        """The same for each output, with the sizes that follow from the graph filled in."""
        return self._executable.outputs

    @property
    def metadata(self) -> Metadata:
        """The `Metadata`: what the file says of the model."""
        return metadata_of(self._source.outline)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rep, (self._source, self._threads, self._precision)

    def run(self, inputs: Any, outputs: Sequence[str] | None = None) -> Outputs:  # type: ignore[override]
        """Compute outputs.

        Args:
            inputs: A list, a single array, or a dict, which may override initializers that the model lists as
                inputs.
            outputs: The names of the values to return, by default the model's. Inner ones are allowed.

        Returns:
            `Outputs` of the kind that was given: arrays, Tensors, or Apache SINGA's. Tensors are recorded
            node by node if any input requires a gradient.

        Raises:
            InputError: If an input is missing, unknown or misshapen, or a node cannot take its operands.
        """
        if outputs is None and (results := self._executable.run_if_plain(inputs)) is not None:
            return Outputs(results, self.output_names)
        feed = by_name(inputs, self._ports, self.input_names)
        wanted = (
            self.output_names
            if outputs is None
            else tuple([outputs] if isinstance(outputs, str) else outputs)
        )
        if (foreign := bridge.first_singa_tensor(feed.values())) is not None:
            arrays = self.run({name: bridge.unwrapped(x) for name, x in feed.items()}, wanted)
            return Outputs([bridge.singa_tensor(np.asarray(y), foreign) for y in arrays], wanted)
        tensors = [x for x in feed.values() if isinstance(x, Tensor)]
        if any(x.requires_grad for x in tensors):
            self._on_tape = self._on_tape or ImportedGraph(self._source)
            return Outputs(self._on_tape.run(feed, wanted), wanted)
        results = self._executable.run(_arrays(feed) if tensors else feed, wanted)
        return Outputs([constant(y) for y in results] if tensors else results, wanted)

    def profile(self, inputs: Any) -> Profile:
        """Run once on `inputs`, for a `Profile`: each step's time, and why a node missed its fast kernel."""
        return self._executable.profile(_arrays(by_name(inputs, self._ports, self.input_names)))


def _arrays(feed: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x.data if isinstance(x, Tensor) else x for name, x in feed.items()}
