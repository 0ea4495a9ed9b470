from collections.abc import Callable, Sequence
from typing import Any

class Declined(ValueError):
    """Arguments that native code will not take. The message says what was expected."""

class TooLarge(MemoryError):
    """Its argument is the number of the step that ran out of memory, or the number of steps for an output."""

def targets() -> list[str]:
    """The instruction sets that this CPU can run, from the plainest to the fastest."""

def step_kinds() -> list[str]: ...

class Plan:
    """Steps over numbered values, of which the first are the inputs."""

    def __init__(self, target: str, threads: int, inputs: int, /) -> None: ...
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
        """Gives the first output's number. `fallback` runs if there is no `kind`, or the step declines."""

    def seal(self, outputs: Sequence[int], keep_layouts: bool = False) -> None: ...
    def run(self, inputs: Sequence[Any], /) -> list[Any]: ...
    def profile(self, inputs: Sequence[Any], /) -> list[tuple[float, str]]:
        """For each step, its seconds and why it declined, if it did."""
