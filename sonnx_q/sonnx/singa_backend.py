"""SINGA's importer, in its 3.0 and later call forms."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx.backend.base

from sonnx_q.eager.tensor import Tensor
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.graph.source import ModelOrPath
from sonnx_q.sonnx import backend
from sonnx_q.sonnx.nodes import NodeOperator, OnnxNode
from sonnx_q.sonnx.singa_rep import SingaRep


class SingaBackend(onnx.backend.base.Backend):
    @classmethod
    def supports_device(cls, device: Any) -> bool:
        return backend.supports_device(device)

    @classmethod
    def _check_device(cls, device: Any) -> None:
        if not cls.supports_device(device):
            raise UnsupportedError(
                f"device {device!r} is not supported; expected 'CPU' or the default device"
            )

    @classmethod
    def prepare(  # type: ignore[override]
        cls,
        model: ModelOrPath,
        device: Any = "CPU",
        *,
        threads: int | None = None,
        precision: str = "exact",
        init_inputs: Any = None,
        keep_initializers_as_inputs: bool = True,
    ) -> SingaRep:
        """Compile a model. The last two arguments are SINGA 3.0's, which needed a trial run; none is made."""
        cls._check_device(device)
        rep = SingaRep(model)
        rep._compile(threads, precision)
        return rep

    @classmethod
    def run_node(  # type: ignore[override]
        cls,
        onnx_node: OnnxNode | onnx.NodeProto,
        inputs: Mapping[str, Any] | Sequence[Any],
        *more: Any,
        device: Any = "CPU",
        opset_version: int = 11,
    ) -> OrderedDict[str, Any]:
        """One node's outputs by name: Tensors if any input is one, else arrays.

        By position, the opset comes third (SINGA 3.0), or after the device.
        """
        for given in more:
            device, opset_version = (device, given) if isinstance(given, int) else (given, opset_version)
        cls._check_device(device)
        operator = NodeOperator(onnx_node, opset_version)
        node = operator.node
        if isinstance(inputs, Mapping):
            if missing := [name for name in node.inputs if name and name not in inputs]:
                raise InputError(f"input {missing[0]!r} of {node.op_type} is missing")
            inputs = [inputs[name] for name in node.inputs if name]
        outputs: Sequence[Any]
        if any(isinstance(x, Tensor) for x in inputs):
            outputs = operator(*inputs)
        else:
            outputs = backend.run_node(
                node.to_proto(), inputs, opset_version=None if node.domain else opset_version
            )
        return OrderedDict(zip(filter(None, node.outputs), outputs, strict=True))


def get_op(onnx_node: OnnxNode | onnx.NodeProto, inputs: Any = None, opset_version: int = 11) -> Any:
    """With a list of Tensors, `(None, forward)`, as in SINGA 3.0: no operator here needs a handle.

    Without one, just `forward`, which maps the node's inputs to a tuple of its outputs.
    """
    if inputs is None or isinstance(inputs, int):
        return NodeOperator(onnx_node, inputs or opset_version)
    return None, NodeOperator(onnx_node, opset_version, inputs)


prepare, run_node = SingaBackend.prepare, SingaBackend.run_node
