"""SINGA's `opt` module: optimizers, and schedules for their settings."""

from sonnx_q.opt.base import Optimizer
from sonnx_q.opt.distributed import DistOpt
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
