"""Export to ONNX and import from it, under SINGA's names.

To run a model and no more, `sonnx_q.prepare` is the plainer way. docs/singa.md lists what differs from SINGA.

Attributes:
    load: `onnx.load`.
    save: `onnx.save`. Unlike `sonnx_q.save`, it needs telling what to do above 2 GB.
"""

from onnx import load, save

from sonnx_q.sonnx.frontend import SingaFrontend, to_onnx
from sonnx_q.sonnx.nodes import OnnxAttributes, OnnxNode
from sonnx_q.sonnx.singa_backend import SingaBackend, get_op, prepare, run_node
from sonnx_q.sonnx.singa_rep import SingaOps, SingaRep
from sonnx_q.sonnx.sonnx_model import SONNXModel

__all__ = [
    "OnnxAttributes",
    "OnnxNode",
    "SONNXModel",
    "SingaBackend",
    "SingaFrontend",
    "SingaOps",
    "SingaRep",
    "get_op",
    "load",
    "prepare",
    "run_node",
    "save",
    "to_onnx",
]
