"""A pass that only ran an imported file is exported as that file."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from sonnx_q.eager.tape import Label, Output
from sonnx_q.eager.tensor import Tensor
from sonnx_q.formats.dtypes import onnx_type


def label_of(y: Tensor) -> Label | None:
    origin = y.origin()
    return origin.node.labels.get(origin.position) if isinstance(origin, Output) else None


def _key(origin: object) -> object:
    """A leaf goes by identity, since `==` on Tensors is elementwise."""
    return origin if isinstance(origin, Output) else id(origin)


def whole_file(inputs: Sequence[Tensor], outputs: Sequence[Tensor], opset: int | None) -> ir.Model | None:
    """None unless they are all the inputs and outputs of one run, in order and under the file's names."""
    labels = [label_of(y) for y in outputs]
    run = labels[0] and labels[0].run
    if run is None or any(label is None or label.run is not run for label in labels):
        return None
    if [label and label.name for label in labels] != run.output_names or opset not in (None, run.opset):
        return None
    if [port and _key(port.sources[0]) for port in run.ports] != [_key(x.origin()) for x in inputs]:
        return None
    names = [*(port.labels[0].name for port in run.ports if port), *run.output_names]
    if any(x.name not in (None, name) for x, name in zip([*inputs, *outputs], names, strict=True)):
        return None
    if (model := run.written_back()) is not None:  # the checker wants the rank of every input and output
        fed = [x for x in model.graph.inputs if x.const_value is None]
        for value, x in zip([*fed, *model.graph.outputs], [*inputs, *outputs], strict=True):
            if value.shape is None and isinstance(x.data, np.ndarray):
                value.type = value.type or ir.TensorType(onnx_type(x.data.dtype))
                value.shape = ir.Shape([None] * x.ndim())
    return model
