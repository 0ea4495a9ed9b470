"""Mixtures of experts. Each expert is packed on its own, so no more than one is ever unpacked."""

import math
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.fingerprint import fingerprint
from sonnx_q.compiler.registry import Lowering, NoKernel, lowering
from sonnx_q.compiler.rules.weights import as_signed, block_for, has_nan
from sonnx_q.compiler.step import Resources, Step
from sonnx_q.formats.dtypes import E2M1, E4M3, FLOAT32, FLOATS, INT8, UINT4, Array, DType
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import fixed_shape
from sonnx_q.kernels import experts, gemm
from sonnx_q.kernels.kernel import Kernel, Weights
from sonnx_q.kernels.machine import Unsupported
from sonnx_q.ops.packing import unpack
from sonnx_q.ops.registry import INTERNAL, attributes


class _Stack:
    """The weights of a GroupedMatMul."""

    def __init__(self, analysis: Lowering, node: ir.Node) -> None:
        self._analysis, self._values, self._attrs = analysis, operands(node, 8)[4:], attributes(node)
        if not all(x is None or analysis.is_constant(x) for x in self._values):
            raise NoKernel("its weights are not constant")
        attrs, weights = self._attrs, self._values[0]
        self.count, self._outputs = (fixed_shape(weights) or (0,))[0], slice(*attrs["outputs"])
        codes = E2M1 if attrs["e2m1"] else INT8 if attrs["bits"] == 8 else UINT4
        self.dtype: DType = codes if attrs["bits"] else dtype_of(weights) or FLOAT32
        if self.dtype not in {*FLOATS, E4M3, codes}:
            raise NoKernel(f"there is no kernel for weights of {self.dtype}")
        span = attrs["block"][1]
        self._block = (
            block_for(attrs["K"]) if span >= attrs["K"] or self._values[1] is None else math.gcd(span, 128)
        )
        if self._block < 8:
            raise NoKernel("the scales are not shared by blocks of eight or more along the reduced axis")
        self.quantize_a = analysis.fast and self.dtype in (UINT4, E2M1, INT8) and self._block >= 16
        self.key = *(fingerprint(analysis, x) for x in self._values), repr(attrs), self._block

    @cached_property
    def _arrays(self) -> list[Array | None]:
        return [x and self._analysis.array(x) for x in self._values]

    def _unpacked(self, octets: Array, count: int) -> Array:
        bits = self._attrs["bits"]
        if 8 % bits:
            return unpack(octets, np.array(count), bits=bits)
        codes = octets[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
        return codes.reshape(*octets.shape[:-1], -1)[..., :count]

    def _codes(self, stored: Array) -> Array | gemm.NibblePairs:
        """[K, N]. Codes of 2 and 3 bits take 4."""
        attrs, bits = self._attrs, self._attrs["bits"]
        if attrs["packed_along_n"]:
            return self._unpacked(stored, attrs["N"])[:, self._outputs].view(E2M1)
        rows = stored[self._outputs]
        if bits == 4 and attrs["K"] % 2 == 0:
            return gemm.NibblePairs(rows.T, self.dtype, 0)
        return (self._unpacked(rows, attrs["K"]).view(self.dtype) if 0 < bits < 8 else rows).T

    def _spread(self, by_block: Array) -> Array:
        """From the node's [N, K] blocks to a row for each of the kernel's, and an entry for each column."""
        attrs, (down, across) = self._attrs, self._attrs["block"]
        rows = (
            by_block[self._outputs] if down == 1 else by_block[np.arange(attrs["N"])[self._outputs] // down]
        )
        is_ready = across == self._block or rows.shape[1] == 1
        return rows.T if is_ready else rows[:, np.arange(0, attrs["K"], self._block) // across].T

    def weights(self, expert: int) -> Weights:
        stored, scales, zeros, factor = (None if x is None else x[expert] for x in self._arrays)
        assert stored is not None
        attrs, codes = self._attrs, self._codes(stored)
        if self.dtype == FLOAT32:
            return gemm.float_weights(np.asarray(codes)[None, None])
        if self.dtype == E4M3 and has_nan(stored):
            raise Unsupported("the weights hold NaN")
        if zeros is not None and scales is not None:
            zeros = self._spread(self._unpacked(zeros, scales.shape[zeros.ndim - 1]).reshape(scales.shape))
        elif attrs["bits"] and not attrs["e2m1"]:
            zeros = np.full((1, 1), 2 ** (attrs["bits"] - 1))
        if zeros is not None:
            if isinstance(codes, np.ndarray):
                codes, zeros = as_signed(codes, zeros)
            zeros = zeros.astype(INT8) if zeros.any() else None
        scales = None if scales is None else self._spread(scales)
        if (
            scales is not None
            and scales.dtype == E4M3
            and factor is not None
            and abs(factor) < 1e30
            and not has_nan(scales)
        ):
            return gemm.blocked_weights(codes, self._block, scales, np.float32(factor), zeros)
        if scales is not None:
            scales = scales.astype(FLOAT32, copy=False)
        if factor is not None:
            scales = np.asarray(factor if scales is None else scales * factor)
        return gemm.blocked_weights(codes, self._block, scales, None, zeros)


@lowering("GroupedMatMul", domain=INTERNAL)
def _grouped_matmul(analysis: Lowering, node: ir.Node) -> Step:
    stack = _Stack(analysis, node)

    def kernel(resources: Resources) -> Kernel:
        packed = [resources.packed((stack.key, i), partial(stack.weights, i)) for i in range(stack.count)]
        return experts.grouped_gemm(packed, stack.quantize_a)

    detail = f"{stack.dtype} x int8" if stack.quantize_a else str(stack.dtype)
    return Step(kernel, operands(node, 4), node.outputs, detail=detail)
