"""Where a run spent its time."""

from typing import NamedTuple


class StepProfile(NamedTuple):
    nodes: tuple[str, ...]
    """The nodes of the model that the step stands for."""
    kernel: str
    """The native kernel, or "python"."""
    seconds: float
    note: str
    """Why a quantized node missed its fast kernel, or why the step ran in Python."""


class Profile(tuple[StepProfile, ...]):
    """The steps that ran, in order. Those of a body follow the If, Loop or Scan that holds it.

    It prints as a table of time by kernel.
    """

    def __str__(self) -> str:
        groups: dict[tuple[str, str], list[StepProfile]] = {}
        for step in self:
            groups.setdefault((step.kernel, step.note), []).append(step)
        seconds = {key: sum(step.seconds for step in steps) for key, steps in groups.items()}
        total = sum(seconds.values())
        lines = [f"{'ms':>9} {'share':>6} {'steps':>6}  kernel"]
        for key in sorted(groups, key=seconds.__getitem__, reverse=True):
            (kernel, note), share = key, seconds[key] / total if total else 0
            remark = f" ({groups[key][0].nodes[-1]}: {note})" if note else ""
            lines.append(f"{seconds[key] * 1e3:9.3f} {share:6.1%} {len(groups[key]):6}  {kernel}{remark}")
        return "\n".join([*lines, f"{total * 1e3:9.3f} {'':6} {len(self):6}  in all"])
