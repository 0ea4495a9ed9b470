"""SINGA's `opt` module: optimizers, and schedules for their settings."""

from typing import Any, NoReturn

from sonnx_q.errors import UnsupportedError
from sonnx_q.opt.base import Optimizer
from sonnx_q.opt.rules import SGD, AdaGrad, Adam, AdamW, RMSProp
from sonnx_q.opt.schedules import Constant, CosineDecay, DecayScheduler, ExponentialDecay, WarmUp

__all__ = [
    "SGD",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Constant",
    "CosineDecay",
    "DecayScheduler",
    "DistOpt",
    "ExponentialDecay",
    "Optimizer",
    "RMSProp",
    "WarmUp",
]


def DistOpt(*arguments: Any, **options: Any) -> NoReturn:
    raise UnsupportedError(
        "DistOpt needs NCCL and GPUs, which sonnx_q does not use; call the optimizer itself"
    )
