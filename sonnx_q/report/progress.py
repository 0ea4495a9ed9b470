"""Progress bars for long work, on stderr."""

from collections.abc import Iterable, Iterator
from typing import Self, TypeVar

from rich.console import Console
from rich.progress import Progress, TextColumn

Item = TypeVar("Item")


class Tracker:
    """Shows bars if `show`, which by default is whether stderr is a terminal or a notebook."""

    def __init__(self, show: bool | None) -> None:
        console = Console(stderr=True)
        show = console.is_terminal or console.is_jupyter if show is None else show
        columns = *Progress.get_default_columns(), TextColumn("{task.fields[note]}")
        self._bars = Progress(*columns, console=console, redirect_stdout=False) if show else None

    def __enter__(self) -> Self:
        if self._bars is not None:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bars is not None:
            self._bars.stop()

    def note(self, what: str, text: str) -> None:
        """Shown behind the bar of that description."""
        for task in self._bars.tasks if self._bars is not None else ():
            if task.description == what:
                task.fields["note"] = text

    def track(self, items: Iterable[Item], what: str, total: int | None = None) -> Iterator[Item]:
        if self._bars is None or total == 0:
            yield from items
            return
        for task in self._bars.tasks:  # a search repeats its steps
            if task.description == what:
                self._bars.remove_task(task.id)
        bar = self._bars.add_task(what, total=total, note="")
        for item in items:
            self._bars.advance(bar)
            yield item
