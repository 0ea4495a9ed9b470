"""The options of a session and of a run. One that would change results is honoured or refused."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NoReturn

from sonnx_q.formats.dtypes import Array
from sonnx_q.ort import errors
from sonnx_q.ort.values import OrtValue

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# The entries that change results in a way that sonnx_q has no means to, each with its harmless values.
_REFUSED_ENTRIES = {
    "session.set_denormal_as_zero": ("0",),
    "session.enable_quant_qdq_cleanup": ("0",),
    "session.disable_cpu_ep_fallback": ("0",),
    "session.load_model_format": ("", "ONNX"),
    "session.save_model_format": ("", "ONNX"),
    "session.gqa_value_layout": ("", "BNSH"),
    "optimization.enable_gelu_approximation": ("0",),
    "optimization.enable_cast_chain_elimination": ("0",),
}


def _refuse(what: str) -> NoReturn:
    raise errors.error(f"sonnx_q cannot honour {what}", errors.NotImplemented, errors.Fail)


class GraphOptimizationLevel(IntEnum):
    """Every level gives the same plan, whose results are those of the graph as it is written.

    Example:
        >>> options = ort.SessionOptions()
        >>> options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    """

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """In either, the steps run one after another, each on all threads.

    Example:
        >>> options = ort.SessionOptions()
        >>> options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    """

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """In each, the steps run in the file's order.

    Example:
        >>> options = ort.SessionOptions()
        >>> options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    """

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options:
    """Like ONNX Runtime's, they refuse an attribute that they do not have."""

    logid = ""
    log_severity_level = -1
    log_verbosity_level = 0

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not hasattr(self, name):
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        super().__setattr__(name, value)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise errors.BindingError(f"{type(self).__name__} has no entry {key!r}")
        return self._entries[key]


class SessionOptions(_Options):
    """How a session is made. It has all of ONNX Runtime's attributes, of which these have an effect.

    Attributes:
        intra_op_num_threads: The threads of a run. 0 is one for each physical core.
        log_severity_level: For what is logged while the model loads, as in `set_default_logger_severity`.
        optimized_model_filepath: Gets a copy of the model, since a plan is no ONNX graph.
        enable_profiling: Gives a warning. `sonnx-q bench` has the profile.

    Example:
        >>> options = ort.SessionOptions()
        >>> options.intra_op_num_threads = 1
        >>> session = ort.InferenceSession("model.onnx", options)
    """

    intra_op_num_threads = 0
    inter_op_num_threads = 0
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    optimized_model_filepath = ""
    enable_profiling = False
    profile_file_prefix = "onnxruntime_profile_"
    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    use_deterministic_compute = False
    use_per_session_threads = True

    def __init__(self) -> None:
        super().__init__()
        self._initializers: dict[str, Array] = {}
        self._sizes: dict[str, int] = {}

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Set the entry `key` to `value`. Most concern ONNX Runtime's threads and rewrites, and do nothing.

        Raises:
            NotImplemented: For one that would change results, such as "session.set_denormal_as_zero".
        """
        if value not in _REFUSED_ENTRIES.get(key, (value,)):
            _refuse(f"{key} = {value!r}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """The value of the entry `key`.

        Raises:
            RuntimeError: If it was not set.
        """
        return self._entry(key)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Use `value` in place of the model's initializer `name`, whose type and shape it must have."""
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """`add_initializer` for each of `names` and `values`. Their external data need not exist."""
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Report `size` for the axes called `name`."""
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Does nothing with `denotation` and `size`: a plan serves any size."""

    def has_providers(self) -> bool:
        """Always False."""
        return False

    def register_custom_ops_library(self, path: str) -> None:
        """Always raises `NotImplemented`: the library at `path` would call into ONNX Runtime."""
        _refuse(f"the custom operators in {path}")

    def add_external_initializers_from_files_in_memory(self, *args: Any) -> None:
        """Always raises `NotImplemented`, whatever `args` are. Use `add_external_initializers` instead."""
        _refuse("external data in memory; give it to add_external_initializers")


class RunOptions(_Options):
    """How one run goes. It has all of ONNX Runtime's attributes, of which one has an effect.

    Attributes:
        terminate: While it is True, no run starts. One that has started finishes, and then raises `Fail`.

    Example:
        >>> options = ort.RunOptions()
        >>> [y] = ort.InferenceSession("model.onnx").run(None, {"x": x}, options)
    """

    terminate = False
    only_execute_path_to_fetches = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Set the entry `key` to `value`. They concern memory and other devices, and do nothing."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """The value of the entry `key`.

        Raises:
            RuntimeError: If it was not set.
        """
        return self._entry(key)

    def add_active_adapter(self, adapter: Any) -> None:
        """Always raises `NotImplemented`. Feed the weights of the `adapter` as inputs."""
        _refuse("a LoraAdapter; feed its weights as inputs")
