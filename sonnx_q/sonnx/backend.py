"""The functions of `onnx.backend.base.Backend`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from sonnx_q.eager.device import CPU
from sonnx_q.eager.tensor import Tensor
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import onnx_type
from sonnx_q.graph.repair import newest_opset
from sonnx_q.graph.source import ModelOrPath
from sonnx_q.sonnx import bridge
from sonnx_q.sonnx.rep import Outputs, Rep


def supports_device(device: Any) -> bool:
    """Whether `device` is "CPU", or a CPU Device: ours, or Apache SINGA's.

    Example:
        >>> sonnx_q.supports_device("CPU"), sonnx_q.supports_device("CUDA:0")
        (True, False)
    """
    if callable(getattr(device, "id", None)):
        return device.id() == CPU.id()
    return str(device).upper().partition(":")[0] == "CPU"


def prepare(
    model: ModelOrPath, device: Any = "CPU", threads: int | None = None, precision: str = "exact"
) -> Rep:
    """Load and compile a model once, for any number of runs. See docs/running.md.

    Args:
        model: A path is quicker than a ModelProto, and finds external data.
        device: Only the CPU.
        threads: By default the physical cores that the process may use.
        precision: With "exact", no value is rounded that the graph does not round. "fast" lets activations be
            rounded to int8 where they meet 4-bit or 8-bit integer weights.

    Returns:
        A `Rep`.

    Raises:
        InvalidModelError: If the file cannot be read, or breaks the rules of ONNX.
        UnsupportedError: For another device, or for operators that sonnx_q lacks, all of which it lists.

    Example:
        >>> rep = sonnx_q.prepare("model.onnx")
        >>> rep.run({"x": x})["y"].shape
        (2, 10)
    """
    if not supports_device(device):
        raise UnsupportedError(f"device {device!r} is not supported; expected 'CPU'")
    return Rep(model, threads, precision)


def run_model(model: ModelOrPath, inputs: Any, device: Any = "CPU", **options: Any) -> Outputs:
    """`prepare(model, device, **options).run(inputs)`, for a model that is run only once.

    Example:
        >>> [y] = sonnx_q.run_model("model.onnx", [x])
    """
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: Any = "CPU",
    outputs_info: Any = None,
    opset_version: int | None = None,
) -> Outputs:
    """Run one node.

    Args:
        node: Of any domain.
        inputs: A value for each input that is not left out, in order or by name. A list of arrays is a
            sequence.
        device: Only the CPU.
        outputs_info: Part of ONNX's interface. Not used.
        opset_version: Of the node's domain. By default the newest.

    Raises:
        InputError: If an input is missing.

    Example:
        >>> [y] = sonnx_q.run_node(onnx.helper.make_node("Relu", ["a"], ["b"]), [np.float32([-1, 2])])
        >>> y
        array([0., 2.], dtype=float32)
    """
    if not isinstance(node, onnx.NodeProto):
        raise InputError(f"expected an onnx.NodeProto, not {type(node).__name__}")
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        if len(inputs) not in (len(names), len(node.input)):
            raise InputError(
                f"got {len(inputs)} inputs; {node.op_type} reads {len(names)}: {', '.join(names)}"
            )
        pairs = zip(names if len(inputs) == len(names) else node.input, inputs, strict=True)
        inputs = {name: x for name, x in pairs if name}
    if missing := [name for name in names if name not in inputs]:
        raise InputError(f"input {missing[0]!r} of {node.op_type} is missing")
    declared = [helper.make_value_info(name, _type_of(inputs[name])) for name in dict.fromkeys(names)]
    results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    domain = "" if node.domain == "ai.onnx" else node.domain
    opsets = {"": newest_opset(""), domain: opset_version or newest_opset(domain)}
    model = helper.make_model(
        helper.make_graph([node], node.op_type, declared, results),
        opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
    )
    return prepare(model, device).run(inputs)


def _type_of(given: Any) -> onnx.TypeProto:
    data = given.data if isinstance(given, Tensor) else bridge.unwrapped(given)
    if data is None:
        return helper.make_optional_type_proto(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    if isinstance(data, Mapping):
        return onnx.TypeProto()
    if isinstance(data, list) and all(isinstance(item, np.ndarray) for item in data):
        element = onnx_type(data[0].dtype) if data else onnx.TensorProto.FLOAT
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))
    array = np.asarray(data)
    return helper.make_tensor_type_proto(onnx_type(array.dtype), array.shape)
