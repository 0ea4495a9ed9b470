"""InferenceSession."""

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sonnx_q.errors import InputError, InvalidModelError, SonnxError, UnsupportedError
from sonnx_q.graph.model_files import save_model
from sonnx_q.graph.signature import ValueInfo, metadata_of
from sonnx_q.graph.source import Source
from sonnx_q.ort import errors
from sonnx_q.ort.binding import IOBinding
from sonnx_q.ort.environment import CPU, check_providers, logging_at
from sonnx_q.ort.options import DATA_FOLDER, RunOptions, SessionOptions
from sonnx_q.ort.values import OrtValue, unwrapped
from sonnx_q.runtime.executable import Executable
from sonnx_q.runtime.feeds import by_name

_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    """An input or an output.

    Attributes:
        name: Its name in the graph.
        type: Such as "tensor(float)".
        shape: An open size is its name, or None. It is empty if the rank is unknown.

    Example:
        >>> ort.InferenceSession("model.onnx").get_inputs()
        [NodeArg(name='x', type='tensor(float)', shape=['batch', 32])]
    """

    name: str
    type: str | None
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    """What a model's file says of it.

    `producer_name`, `graph_name`, `graph_description`, `domain` and `description` are as in `Metadata`.

    Attributes:
        version: The model's own, or 2**63 - 1 if it has none.
        custom_metadata_map: Its `metadata_props`.

    Example:
        >>> ort.InferenceSession("model.onnx").get_modelmeta().graph_name
        'net'
    """

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def _opened(model: str | bytes, options: SessionOptions) -> Source:
    for path in model, options.optimized_model_filepath:
        if isinstance(path, str) and path.endswith(".ort"):
            raise errors.error(f"{path} is in the ORT format; use ONNX", errors.NotImplemented, errors.Fail)
    folder = options._entries.get(DATA_FOLDER)
    try:
        return Source(model, Path(folder) if folder else None).replacing(options._initializers)
    except InvalidModelError as error:
        if isinstance(model, str) and not os.path.exists(model):
            raise errors.error(error, errors.NoSuchFile) from error
        raise errors.error(error, errors.InvalidProtobuf, errors.InvalidArgument, errors.Fail) from error


def _check_not_terminated(options: RunOptions | None) -> None:
    if options is not None and options.terminate:
        raise errors.error("the run's `terminate` is set", errors.Fail)


class InferenceSession:
    """A model that is ready to run, from any number of threads.

    Args:
        path_or_bytes: An ONNX file, or its contents.
        sess_options: Threads, and values for initializers.
        providers: Any but "CPUExecutionProvider" gives a warning, and is passed over.
        provider_options: One dict for each provider. Not used.
        precision: "exact" or "fast", as for `prepare`. By default SONNX_Q_PRECISION, or else "exact".
        **kwargs: ONNX Runtime's others, which concern its rewrites and its providers. Not used.

    Raises:
        NoSuchFile: If there is no such file.
        InvalidProtobuf: If it is not a model.
        InvalidGraph: If the model breaks the rules of ONNX.
        NotImplemented: If it has an operator that sonnx_q lacks.

    Example:
        >>> session = ort.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
        >>> [y] = session.run(None, {session.get_inputs()[0].name: x})
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        precision: str | None = None,
        **kwargs: Any,
    ) -> None:
        model, options = os.fspath(path_or_bytes), sess_options or SessionOptions()
        if not isinstance(options, SessionOptions):
            raise TypeError(f"sess_options is a {type(options)}; expected a sonnx_q.ort.SessionOptions")
        check_providers(providers, provider_options)
        if options.enable_profiling:
            warnings.warn(
                "enable_profiling writes no file here; `sonnx-q bench` has the profile", stacklevel=2
            )
        # Packages read these five, though they are private.
        self._model_path = model if isinstance(model, str) else None
        self._model_bytes = None if isinstance(model, str) else model
        self._sess_options, self._providers = options, [CPU]
        self._provider_options: dict[str, dict[str, str]] = {CPU: {}}
        precision = precision or os.environ.get("SONNX_Q_PRECISION") or "exact"
        with logging_at(options.log_severity_level):
            self._source = _opened(model, options)
            try:
                self._executable = Executable(
                    self._source, max(options.intra_op_num_threads, 0) or None, precision
                )
            except UnsupportedError as error:
                raise errors.error(error, errors.NotImplemented, errors.InvalidGraph, errors.Fail) from error
            except SonnxError as error:
                raise errors.error(error, errors.InvalidGraph, errors.InvalidArgument, errors.Fail) from error
            if options.optimized_model_filepath:
                save_model(self._source.model(), Path(options.optimized_model_filepath))
        self._output_names = frozenset(self._executable.output_names)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Compute outputs.

        Args:
            output_names: Those to return. None or an empty list asks for all.
            input_feed: Arrays, lists or OrtValues, by name.
            run_options: Its `terminate` is obeyed.

        Returns:
            An array for each tensor, a list for each sequence, and a dict for each map.

        Raises:
            InvalidArgument: If an input is missing, unknown or misshapen, or an output is unknown.
            Fail: If a node cannot take its operands.
        """
        _check_not_terminated(run_options)
        executable = self._executable
        wanted = tuple(output_names) if output_names else executable.output_names
        try:
            results = executable.run_if_plain(input_feed) if wanted == executable.output_names else None
            if results is None:
                if unknown := [name for name in wanted if name not in self._output_names]:
                    raise InputError(f"the model has no output {unknown[0]!r}")
                feed = {name: unwrapped(x) for name, x in input_feed.items()}
                results = executable.run(by_name(feed, executable.ports, executable.input_names), wanted)
        except UnsupportedError as error:
            raise errors.error(error, errors.NotImplemented, errors.Fail) from error
        except SonnxError as error:
            raise errors.error(error, errors.InvalidArgument, errors.Fail, errors.RuntimeException) from error
        _check_not_terminated(run_options)
        return results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """`run` with `output_names`, `input_dict_ort_values` and `run_options`, for results as OrtValues."""
        return [OrtValue(y) for y in self.run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """`run` with `output_names`, `input_feed` and `run_options`, in a new thread.

        That then calls `callback(results, user_data, message)`. The message is empty unless the run failed.
        """

        def work() -> None:
            try:
                results, message = self.run(output_names, input_feed, run_options), ""
            except Exception as error:  # the caller waits for the callback, whatever went wrong
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        """A new binding, with nothing bound."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """`run` with `run_options`, from the inputs of `iobinding` to its outputs.

        Raises:
            RuntimeError: If no output is bound, the run fails, or a result does not fit its memory.
        """
        try:
            iobinding._run_with(lambda names, feed: self.run(names, feed, run_options))
        except (errors.Fail, errors.InvalidArgument) as error:
            raise errors.BindingError(str(error)) from error

    def _described(self, values: Sequence[ValueInfo]) -> list[NodeArg]:
        sizes: Mapping[Any, int] = self._sess_options._sizes
        return [NodeArg(x.name, x.type, [sizes.get(n, n) for n in x.shape or ()]) for x in values]

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run needs."""
        return self._described(self._executable.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, with the sizes that follow from the graph filled in."""
        return self._described(self._executable.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return self._described(self._executable.inputs_with_defaults)

    def get_modelmeta(self) -> ModelMetadata:
        """What the file says of the model."""
        found = metadata_of(self._source.outline)
        return ModelMetadata(
            found.producer_name,
            found.graph_name,
            found.graph_description,
            found.domain,
            found.description,
            _NO_VERSION if found.version is None else found.version,
            found.properties,
        )

    def get_session_options(self) -> SessionOptions:
        """Those that it was made with."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """Always `["CPUExecutionProvider"]`."""
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """An empty dict for that provider."""
        return self._provider_options

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        """Check `providers` and `provider_options` as the constructor does. The session stays on the CPU."""
        check_providers(providers, provider_options)

    def enable_fallback(self) -> None:
        """Does nothing: there is no other provider to fall back from."""

    def disable_fallback(self) -> None:
        """Does nothing: there is no other provider to fall back from."""

    def end_profiling(self) -> str:
        """An empty name, since no profile is written."""
        return ""
