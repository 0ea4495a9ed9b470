"""Det."""

import numpy as np

from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.registry import Gradients, operator


@operator("Det", widen=True)
def det(x: Array) -> Array:
    return np.linalg.det(x)


@det.gradient
def _(dy: Array, y: Array, x: Array) -> Gradients:
    """The cofactors, from the singular values, so that a singular matrix has them too."""
    u, values, v = np.linalg.svd(x)
    others = np.where(np.eye(x.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
    return [(dy * np.linalg.det(u @ v))[..., None, None] * ((u * others[..., None, :]) @ v)]
