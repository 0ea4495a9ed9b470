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
    """ONNX's backend interface, in SINGA's forms. Any device but the CPU raises `UnsupportedError`.

    Example:
        >>> [y] = sonnx.SingaBackend.prepare("model.onnx", device.get_default_device()).run([x])
    """

    @classmethod
    def supports_device(cls, device: Any) -> bool:
        """Whether `device` is the CPU."""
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
        """As `sonnx_q.prepare(model, device, threads, precision)`, but it gives a `SingaRep`.

        `init_inputs` and `keep_initializers_as_inputs` are for SINGA 3.0's trial run. None is made.

        Example:
            >>> [y] = sonnx.prepare("model.onnx").run([x])
        """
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

        Args:
            onnx_node: The node.
            inputs: In order, or by name.
            *more: The opset (SINGA 3.0), or the device and then the opset.
            device: Only the CPU.
            opset_version: The form that the node is read in.

        Example:
            >>> sonnx.run_node(onnx.helper.make_node("Neg", ["a"], ["b"]), [w])["b"]
            [-1. -2.]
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
    """The `NodeOperator` that runs `onnx_node` as of `opset_version`.

    With a list of Tensors as `inputs` it is `(None, operator)`, as in SINGA 3.0: none here needs a handle.
    Last inputs that a call leaves out are then taken from that list.

    Example:
        >>> sonnx.get_op(onnx.helper.make_node("Add", ["a", "b"], ["c"]))(w, w)
        ([2. 4.],)
    """
    if inputs is None or isinstance(inputs, int):
        return NodeOperator(onnx_node, inputs or opset_version)
    return None, NodeOperator(onnx_node, opset_version, inputs)


prepare, run_node = SingaBackend.prepare, SingaBackend.run_node
