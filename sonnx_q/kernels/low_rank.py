"""The thin products of an adapter, as one plan for each direction."""

from collections.abc import Callable
from functools import cache

from sonnx_q.kernels.elementwise import Instruction, chain
from sonnx_q.kernels.gemm import MATMUL
from sonnx_q.kernels.kernel import Kernel
from sonnx_q.kernels.machine import Array, Plan, Setup, eager_engine, eager_setup
from sonnx_q.kernels.moves import transpose

_TIMES, _PLUS = (chain(2, [Instruction(op, (0, 1))]) for op in ("mul", "add"))
_TRANSPOSE = transpose((1, 0))
AddStep = Callable[..., int]


def _update(step: AddStep, x: int, down: int, up: int, scale: int, *base: int) -> list[int]:
    y = step(MATMUL, step(_TIMES, step(MATMUL, x, down), scale), up)
    return [step(_PLUS, y, *base) if base else y]


def _gradients(step: AddStep, dy: int, x: int, down: int, up: int, scale: int) -> list[int]:
    hidden = step(_TIMES, step(MATMUL, x, down), scale)
    of_hidden = step(_TIMES, step(MATMUL, dy, step(_TRANSPOSE, up)), scale)
    return [
        step(MATMUL, of_hidden, step(_TRANSPOSE, down)),
        step(_TRANSPOSE, step(MATMUL, step(_TRANSPOSE, of_hidden), x)),
        step(MATMUL, step(_TRANSPOSE, hidden), dy),
    ]


@cache
def _plan(build: Callable[..., list[int]], input_count: int, setup: Setup) -> Plan:
    plan = Plan(eager_engine(setup), input_count)

    def step(kernel: Kernel, *inputs: int) -> int:
        return plan.add_step(kernel.kind, kernel.settings, inputs, 1, None)

    plan.seal(build(step, *range(input_count)))
    return plan


def update(*operands: Array) -> Array:
    """(x down * scale) up + base, of these matrices in this order. The base may be left out."""
    return _plan(_update, len(operands), eager_setup()).run(operands)[0]


def gradients(*operands: Array) -> list[Array]:
    """Of dy, x, down, up and the scale: the gradients of x, down and up."""
    return _plan(_gradients, len(operands), eager_setup()).run(operands)
