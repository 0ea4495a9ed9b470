"""What each runtime accepts, and what it needs to reach its fast kernels."""

from dataclasses import dataclass, field

from sonnx_q.formats.table import FORMATS


@dataclass(frozen=True)
class Target:
    """What a runtime accepts."""

    weights: tuple[str, ...] = tuple(FORMATS)
    activations: tuple[str, ...] = tuple(FORMATS)
    block_sizes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the first is the default
    blocked_ops: tuple[str, ...] | None = None  # None is all
    ragged_blocks: bool = True
    symmetric: bool = False  # only positive scales, no zero points and no int32 bias
    integer_results: bool = True  # it fuses a convolution only if the result is quantized too
    only_fused_pairs: bool = False  # it is slow unless a layer is all in integers or all in floats
    dynamic_ops: tuple[str, ...] = ("MatMul", "Gemm", "Conv")  # with a quick kernel for the dynamic form


_MATRICES = ("MatMul", "Gemm", "Gather")
TARGETS = {
    None: Target(),
    "onnxruntime": Target(
        weights=("int8", "fp8", "int4"),
        block_sizes={"int4": (32, 16, 64, 128, 256)},
        only_fused_pairs=True,
        dynamic_ops=("MatMul", "Gemm", "LSTM"),
    ),
    "openvino": Target(activations=("int8", "fp8"), blocked_ops=_MATRICES, ragged_blocks=False),
    "tensorrt": Target(
        weights=("int8", "fp8", "int4", "nvfp4"),
        activations=("int8", "fp8", "nvfp4"),
        block_sizes={"int4": (64, 128), "nvfp4": (16,)},
        blocked_ops=_MATRICES,
        ragged_blocks=False,
        symmetric=True,
        integer_results=False,
        dynamic_ops=(),
    ),
}
