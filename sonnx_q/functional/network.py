"""The functions behind layers: products, convolution, pooling, normalization, dropout and attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sonnx_q.eager.device import CPU
from sonnx_q.eager.tape import InferenceForm, Mode
from sonnx_q.eager.tensor import Tensor, alike, apply, call, call_many
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32, limits
from sonnx_q.functional import shapes
from sonnx_q.ops import matmul as products
from sonnx_q.ops.registry import INTERNAL, find
from sonnx_q.singa_wrap import BatchNormHandle, ConvHandle, PoolingHandle

_NO_PADDING = (0, 0, 0, 0)


def matmul(x: Tensor, w: Tensor) -> Tensor:
    """`x @ w`. Axes before the last two broadcast.

    Example:
        >>> autograd.matmul(m, m.T())
        [[14. 32.]
         [32. 77.]]
    """
    return call("MatMul", *alike(x, w))


def affine(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    """`x @ w + b`, with the bias added in the GEMM's epilogue. The tape still has both operators."""
    if b.shape != w.shape[1:] or any(t.data.dtype != FLOAT32 for t in (x, w, b)):
        return x @ w + b
    with np.errstate(all="ignore"):
        y = products.affine(products.as_rows(x.data), w.data, b.data).reshape(*x.shape[:-1], *b.shape)
    # The sum stands in for the product: the gradient rules of both read only its shape.
    [product] = apply(find("MatMul"), [x, w], {}, known=[y])
    return apply(find("Add"), [product, b], {}, known=[y])[0]


def gemm(
    A: Tensor,
    B: Tensor,
    C: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """`alpha * A @ B + beta * C`, where `transA` and `transB` transpose their matrix first.

    Example:
        >>> autograd.gemm(m, m, alpha=0.5, transB=1)
        [[ 7.  16. ]
         [16.  38.5]]
    """
    factors = {"alpha": float(alpha), "beta": float(beta)}
    return call("Gemm", *alike(A, B, C), transA=int(transA), transB=int(transB), **factors)


def softmax(x: Tensor, axis: int = 1) -> Tensor:
    """`exp(x)` over its sum. That takes in all the axes from `axis` on, together.

    Example:
        >>> autograd.softmax(Tensor(data=[[0.0, np.log(3)]]))
        [[0.25 0.75]]
    """
    if axis in (-1, x.ndim() - 1) or (axis == 1 and x.ndim() == 1):
        return call("Softmax", x)
    return call("Softmax", shapes.flatten(x, axis)).reshape(shapes.shape(x))


def cossim(a: Tensor, b: Tensor) -> Tensor:
    """The cosine of the angle between each row of `a` and that of `b`.

    Example:
        >>> autograd.cossim(Tensor(data=[[3.0, 4.0]]), Tensor(data=[[1.0, 0.0]]))
        [0.6]
    """
    ab, aa, bb = (shapes.reduce_sum(product, -1, keepdims=0) for product in (a * b, a * a, b * b))
    return ab / call("Sqrt", aa * bb)


def _pads(padding: Sequence[int], extra: Sequence[int]) -> tuple[int, ...]:
    (height, width), (top, bottom, left, right) = padding, extra
    return height + top, width + left, height + bottom, width + right


def conv2d(
    handle: ConvHandle,
    x: Tensor,
    W: Tensor,
    b: Tensor | None = None,
    odd_padding: Sequence[int] = _NO_PADDING,
) -> Tensor:
    """A convolution with weights of the caller's. `layer.Conv2d` keeps its own.

    Args:
        handle: The stride, the padding and the groups.
        x: Images, as (batch, channels, height, width).
        W: Filters, as (filters, channels / group, height, width).
        b: A bias for each filter.
        odd_padding: (top, bottom, left, right), on top of the handle's padding.

    Example:
        >>> handle = singa_wrap.ConvHandle(image, (2, 2), (2, 2), (0, 0), 1, 1, False)
        >>> autograd.conv2d(handle, image, tensor.ones((1, 1, 2, 2)))
        [[[[10. 18.]
           [42. 50.]]]]
    """
    pads = _pads(handle.padding, odd_padding)
    return call("Conv", *alike(x, W, b), strides=tuple(handle.stride), pads=pads, group=handle.group)


def pooling_2d(handle: PoolingHandle, x: Tensor, odd_padding: Sequence[int] = _NO_PADDING) -> Tensor:
    """The maximum or mean of each window of the images `x`, as `handle` says. `odd_padding` is `conv2d`'s.

    Example:
        >>> autograd.pooling_2d(singa_wrap.PoolingHandle(image, (2, 2), (2, 2), (0, 0)), image)
        [[[[ 5.  7.]
           [13. 15.]]]]
    """
    window = tuple(handle.kernel_size), tuple(handle.stride)
    return pool(x, *window, is_max=handle.is_max, pads=_pads(handle.padding, odd_padding))


def pool(
    x: Tensor, kernel: tuple[int, ...], strides: tuple[int, ...], *, is_max: bool, **padding: Any
) -> Tensor:
    return call("MaxPool" if is_max else "AveragePool", x, kernel_shape=kernel, strides=strides, **padding)


def globalaveragepool(x: Tensor, data_format: str = "channels_first") -> Tensor:
    """The mean of each channel of the images `x`. `data_format` is "channels_first" or "channels_last".

    Example:
        >>> autograd.globalaveragepool(image)
        [[[[7.5]]]]
    """
    if data_format == "channels_first":
        return call("GlobalAveragePool", x)
    if data_format != "channels_last":
        raise InputError(f"data_format is {data_format!r}; expected channels_first or channels_last")
    return shapes.reduce_mean(x, list(range(1, x.ndim() - 1)))


def _exported_as(y: Tensor, input_count: int, **attributes: Any) -> Tensor:
    if y.creator is not None:
        y.creator.inference_form = InferenceForm(input_count, attributes)
    return y


def batchnorm_2d(
    handle: BatchNormHandle,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    epsilon: float = 1e-5,
) -> Tensor:
    """`scale * (x - mean) / sqrt(variance + epsilon) + bias`, for each channel.

    In training the statistics are the batch's, and `running_mean` and `running_var` move towards them, in
    place, by the momentum of `handle`. Otherwise those two are used.

    Example:
        >>> one, zero = tensor.ones((1,)), tensor.zeros((1,))
        >>> handle = singa_wrap.BatchNormHandle(0.1)
        >>> autograd.batchnorm_2d(handle, image, one, zero, one, 4 * one)[0, 0, 1]
        [1.5 2.  2.5 3. ]
    """
    operands = alike(x, scale, bias, running_mean, running_var)
    if not Mode.training:
        return call("BatchNormalization", *operands, epsilon=epsilon, momentum=1 - handle.momentum)
    # With no momentum ONNX gives the batch's own statistics. Its variance is biased, and SINGA's is not.
    y, mean, var = call_many(
        3, "BatchNormalization", *operands, epsilon=epsilon, momentum=0.0, training_mode=1
    )
    count = x.size() // x.shape[1]
    for running, batch in (running_mean, mean.data), (running_var, var.data * (count / max(count - 1, 1))):
        running.copy_from(running.data + handle.momentum * (batch - running.data))
    return _exported_as(y, 5, epsilon=epsilon, momentum=1 - handle.momentum)


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None = None, epsilon: float = 1e-5) -> Tensor:
    """`scale * (x - mean) / sqrt(variance + epsilon) + bias`, over as many last axes as `scale` has.

    Example:
        >>> autograd.layer_norm(Tensor(data=[1.0, 5.0]), tensor.ones((2,)))
        [-1.  1.]
    """
    return call("LayerNormalization", *alike(x, scale, bias), axis=-scale.ndim(), epsilon=float(epsilon))


def rms_norm(x: Tensor, scale: Tensor, epsilon: float = 1e-5) -> Tensor:
    """`scale * x / sqrt(mean(x²) + epsilon)`, over as many last axes as `scale` has.

    Example:
        >>> autograd.rms_norm(Tensor(data=[1.0, 7.0]), tensor.ones((2,)))
        [0.2 1.4]
    """
    return call("RMSNormalization", *alike(x, scale), axis=-scale.ndim(), epsilon=float(epsilon))


def dropout(x: Tensor, seed: float = 0, ratio: float = 0.5) -> Tensor:
    """In training, `x` with a share `ratio` of it zeroed and the rest divided by `1 - ratio`. Else `x`.

    A `seed` other than 0 fixes the mask. A float in its place is the ratio, as in SINGA 3.0.

    Example:
        >>> autograd.training = True
        >>> np.unique(autograd.dropout(tensor.ones((100,)), ratio=0.5).data).tolist()
        [0.0, 2.0]
    """
    if isinstance(seed, float | np.floating):
        seed, ratio = 0, float(seed)
    if not 0 <= ratio < 1:
        raise InputError(f"the dropout ratio is {ratio}; expected at least 0 and less than 1")
    if not Mode.training:
        return call("Dropout", x, np.float32(ratio))
    drawn = seed or CPU._next_seed()
    return _exported_as(call("Dropout", x, np.float32(ratio), np.True_, seed=drawn), 2)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`softmax(q kᵀ scale + mask) v`.

    Args:
        q: Queries, as (batch, heads, length, size).
        k: Keys. With fewer heads than `q`, groups of its heads share them.
        v: Values, with the heads and the length of `k`.
        mask: A boolean one says what may be seen, and any other is added.
        is_causal: Hide later positions. The queries count as the last positions of the keys, so keys from a
            cache stay visible.
        scale: By default 1 / sqrt(size).

    Example:
        >>> same = Tensor((1, 1, 4, 4))  # equal scores, so each row is the mean of those that it sees
        >>> autograd.attention(same, same, image, is_causal=True)[0, 0, :, 0]
        [0. 2. 4. 6.]
    """
    if any(x.ndim() != 4 for x in (q, k, v)) or q.shape[1] % k.shape[1]:
        raise InputError(
            "attention expects (batch, heads, length, size), with a multiple of k's heads in q; "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    q, k, v = alike(q, k, v)
    masks = [] if mask is None else [_additive_mask(mask, q) if mask.data.dtype == bool else mask]
    end = None
    if is_causal:
        queries, keys = shapes.shape(q)[2], shapes.shape(k)[2]
        end = shapes.arange(keys - queries + 1, keys + 1)[:, None]
        if masks or q.shape[2] > k.shape[2]:  # a row may then see nothing, which a bound would make NaN
            masks.append(_additive_mask(call("Less", shapes.arange(0, keys), end), q))
            end = None
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else float(scale)
    return call("SDPA", q, k, v, None, end, None, *masks, domain=INTERNAL, scale=scale, grouped=1)


def _additive_mask(visible: Tensor, like: Tensor) -> Tensor:
    """Finite, even when two are added, so that a row which sees nothing gives no NaN."""
    dtype = like.data.dtype
    return call("Where", visible, np.zeros((), dtype), np.array(limits(dtype)[0] / 4, dtype))
