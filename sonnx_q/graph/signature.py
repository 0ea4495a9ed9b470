"""What a model says of itself: the types and shapes of its inputs and outputs, and its metadata."""

from typing import NamedTuple, TypeAlias

import onnx

from sonnx_q.formats.dtypes import DType, numpy_type
from sonnx_q.graph.protos import declared_type
from sonnx_q.graph.shapes import Size

Shape: TypeAlias = tuple[int | str | None, ...]


class ValueInfo(NamedTuple):
    """An input or an output of a model.

    Attributes:
        name: Its name in the graph.
        type: In ONNX's notation, such as "tensor(float)" or "seq(tensor(int64))".
        dtype: Of a tensor.
        shape: Of a tensor whose rank is known. An open size is its name, or None.

    Example:
        >>> sonnx_q.prepare("model.onnx").inputs[0]
        ValueInfo(name='x', type='tensor(float)', dtype=dtype('float32'), shape=('batch', 32))
    """

    name: str
    type: str | None
    dtype: DType | None
    shape: Shape | None


class Metadata(NamedTuple):
    """What a model's file says of it.

    Attributes:
        producer_name: The tool that wrote it.
        producer_version: That tool's version.
        domain: The model's namespace, such as "org.example".
        version: The model's own, if it has one.
        description: Its doc string.
        graph_name: The name of its main graph.
        graph_description: That graph's doc string.
        opsets: The version of each domain of operators that it imports.
        properties: Its `metadata_props`.

    Example:
        >>> sonnx_q.prepare("model.onnx").metadata.opsets
        {'': 21}
    """

    producer_name: str
    producer_version: str
    domain: str
    version: int | None
    description: str
    graph_name: str
    graph_description: str
    opsets: dict[str, int]
    properties: dict[str, str]


def _element(code: int) -> str:
    return onnx.TensorProto.DataType.Name(code).lower()


def tensor_notation(code: int) -> str:
    return f"tensor({_element(code)})"


def _notation(kind: onnx.TypeProto) -> str | None:
    match kind.WhichOneof("value"):
        case "tensor_type" if kind.tensor_type.elem_type:
            return tensor_notation(kind.tensor_type.elem_type)
        case "sparse_tensor_type":
            return "sparse_" + tensor_notation(kind.sparse_tensor_type.elem_type)
        case "sequence_type":
            return f"seq({_notation(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_notation(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element(kind.map_type.key_type)},{_notation(kind.map_type.value_type)})"
    return None


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None


def value_info(
    declared: onnx.ValueInfoProto,
    inferred_type: onnx.TypeProto | None = None,
    inferred_sizes: tuple[Size, ...] | None = None,
) -> ValueInfo:
    """Inference fills in what the file leaves open, and overrules what it has wrong."""
    kind = declared_type(declared)
    tensor = kind.tensor_type
    shape: Shape | None = tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None
    if inferred_sizes is not None:
        own = (
            shape if shape is not None and len(shape) == len(inferred_sizes) else [None] * len(inferred_sizes)
        )
        shape = tuple(n if isinstance(n, int) else said for n, said in zip(inferred_sizes, own, strict=True))
    if _notation(kind) is None and inferred_type is not None:
        kind = inferred_type
    code = kind.tensor_type.elem_type
    return ValueInfo(declared.name, _notation(kind), numpy_type(code) if code else None, shape)


def metadata_of(model: onnx.ModelProto) -> Metadata:
    return Metadata(
        model.producer_name,
        model.producer_version,
        model.domain,
        model.model_version if model.HasField("model_version") else None,
        model.doc_string,
        model.graph.name,
        model.graph.doc_string,
        {opset.domain: opset.version for opset in model.opset_import},
        {entry.key: entry.value for entry in model.metadata_props},
    )
