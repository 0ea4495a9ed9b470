"""Where a run spent its time."""

from typing import NamedTuple


class StepProfile(NamedTuple):
    """One step of a `Profile`.

    Attributes:
        nodes: The nodes of the model that the step stands for.
        kernel: The native kernel, or "python".
        seconds: The time that it took.
        note: Why a quantized node missed its fast kernel, or why the step ran in Python.

    Example:
        >>> steps = sonnx_q.prepare("model.onnx").profile([x])
        >>> slowest = max(steps, key=lambda step: step.seconds).nodes
    """

    nodes: tuple[str, ...]
    kernel: str
    seconds: float
    note: str


class Profile(tuple[StepProfile, ...]):
    """A `StepProfile` for each step that ran, in order. Those of a body follow their If, Loop or Scan.

    It prints as a table of time by kernel.

    Example:
        >>> print(sonnx_q.prepare("model.onnx").profile([x]))
               ms  share  steps  kernel
        ...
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
