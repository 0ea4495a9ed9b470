"""What the rewrites of a caller's ModelProto share."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.graph.edit import stored_behind
from sonnx_q.graph.save import to_proto
from sonnx_q.graph.source import Source


@contextmanager
def rewriting(proto: onnx.ModelProto) -> Iterator[ir.Model]:
    """A graph to edit. `proto` takes the result only once that is whole and valid."""
    if not isinstance(proto, onnx.ModelProto):
        raise InputError(f"expected an onnx.ModelProto, as onnx.load gives, not {type(proto).__name__}")
    model = Source(proto).model()
    yield model
    result = to_proto(model)
    # Field by field, so that a caller who holds `proto.graph` sees the change.
    proto.graph.CopyFrom(result.graph)
    proto.ir_version = result.ir_version
    for field in ("opset_import", "functions"):
        proto.ClearField(field)
        getattr(proto, field).extend(getattr(result, field))


def stored(value: ir.Value | None) -> ir.Value | None:
    """The initializer or Constant output that a value is, or is an Identity of."""
    return stored_behind(value, lambda node: is_standard(node, "Identity"))


def tensor_in(value: ir.Value) -> ir.TensorProtocol:
    """The contents of a value that `stored` gave."""
    tensor = ir.convenience.get_const_tensor(value)
    assert tensor is not None
    return tensor


def is_standard(node: ir.Node, *op_types: str) -> bool:
    return not node.domain and node.op_type in op_types
