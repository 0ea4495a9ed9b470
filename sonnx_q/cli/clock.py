"""Time a call again and again."""

import time
from collections.abc import Callable

_SECONDS = 1.0


def time_calls(
    call: Callable[[], object], runs: int | None, warm_ups: int = 2, fewest: int = 5, share: float = 1
) -> list[float]:
    """Seconds for each of `runs`, or of those that fit this `share` of a second. A bar would disturb them."""
    for _ in range(warm_ups):
        call()
    seconds: list[float] = []
    deadline = time.perf_counter() + (0 if runs else share * _SECONDS)
    while (start := time.perf_counter()) < deadline or len(seconds) < (runs or fewest):
        call()
        seconds.append(time.perf_counter() - start)
    return seconds
