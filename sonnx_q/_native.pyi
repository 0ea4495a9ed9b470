from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

class Unsupported(ValueError):
    """Arguments that native code will not take. The message says what was expected."""

class TooLarge(MemoryError):
    """Of a plan's `id`, and the step that ran out of memory or, for an output, the number of steps."""

def targets() -> list[str]:
    """The instruction sets that this CPU can run, from the plainest to the fastest."""

def step_kinds() -> list[str]: ...
def call_in_default_float_mode(function: Callable[[], Any], /) -> Any: ...

class Arena:
    """Recycles the memory of results."""

    def __init__(self, most_spare: int, runs_kept: int) -> None:
        """It keeps at most so many bytes that are not in use, for so many runs."""

class Engine:
    """What all plans of a model share: the instruction set, the number of threads, and memory."""

    def __init__(self, target: str, threads: int, cores: int = 1, arena: Arena | None = None) -> None:
        """Runs that overlap share `cores`, or `threads` if those are more.

        Engines that each serve one call may share an `arena`, which then holds their packed weights too.
        """

class PackedWeights:
    def __init__(self, engine: Engine, settings: dict[str, Any]) -> None: ...

class KvCache:
    """An input to which a plan appends in place. The output that holds the result is one too."""

    def __init__(self, engine: Engine, contents: NDArray[Any], axis: int, narrow: bool = False) -> None:
        """With `narrow`, float32 is kept as float16 for as long as all values are within its range."""

    def prefix(self, length: int, /) -> KvCache:
        """Running a plan on it overwrites what follows."""

    def array(self) -> NDArray[Any]:
        """A copy, of the type that it was made from."""

    def view(self) -> NDArray[Any]:
        """As it is kept, so perhaps in float16."""

class Plan:
    """Steps over numbered values, of which the first are the inputs."""

    def __init__(self, engine: Engine, inputs: int, /) -> None: ...
    @property
    def id(self) -> int: ...
    def add_constant(self, value: Any, /) -> int: ...
    def add_step(
        self,
        kind: str | None,
        settings: dict[str, Any],
        inputs: Sequence[int],
        output_count: int,
        fallback: Callable[[list[Any]], Sequence[Any]] | None,
        /,
    ) -> int:
        """Gives the first output's number. `fallback` runs if there is no `kind`, or on `Unsupported`.

        An unknown kind, or a setting that the step does not read, raises RuntimeError.
        """

    def seal(self, outputs: Sequence[int], keep_layouts: bool = False) -> None: ...
    def run(self, inputs: Sequence[Any], wanted: Sequence[int] | None = None) -> list[Any]: ...
    def profile(self, inputs: Sequence[Any], /) -> dict[int, list[tuple[int, float, str]]]:
        """By the `id` of each plan entered, for each step: its calls, its seconds, and why it fell back."""
