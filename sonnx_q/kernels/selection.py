"""Steps that pick elements by their values. Their operands are those of the ONNX operators."""

from sonnx_q.kernels.kernel import Kernel

NON_ZERO = Kernel("non_zero")


def arg_extreme(axis: int, largest: bool, keepdims: bool, last: bool) -> Kernel:
    """ArgMax or ArgMin. With `last`, the last of equals wins."""
    return Kernel("arg_extreme", {"axis": axis, "largest": largest, "keepdims": keepdims, "last": last})


def top_k(axis: int, largest: bool) -> Kernel:
    return Kernel("top_k", {"axis": axis, "largest": largest})


def non_max_suppression(center_point_box: bool) -> Kernel:
    return Kernel("non_max_suppression", {"center_point_box": center_point_box})
