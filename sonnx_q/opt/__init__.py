"""SINGA's `opt` module: optimizers, and schedules for their settings.

A setting such as `lr` is a number or a `DecayScheduler`. A negative one raises `InputError`. In the formulas,
`g` is a parameter's gradient, and the step is what is subtracted from the parameter.
"""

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
