"""Boxes: NonMaxSuppression and MaxRoiPool."""

from collections.abc import Sequence

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.registry import operator


def _survivors(low: Array, high: Array, candidates: Array, most: int, threshold: Array | float) -> list[int]:
    areas, kept = (high - low).prod(-1), list[int]()
    while len(candidates) and len(kept) < most:
        best, rest = candidates[0], candidates[1:]
        kept.append(best)
        sides = np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])
        overlap = sides.clip(0).prod(-1)
        candidates = rest[~(overlap / (areas[best] + areas[rest] - overlap) > threshold)]
    return kept


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise InputError(
            f"boxes of shape {list(boxes.shape)} do not suit scores of shape {list(scores.shape)}"
        )
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    most = 0 if most_per_class is None else most_per_class.item()
    threshold = 0.0 if iou_threshold is None else iou_threshold.reshape(())
    selected = []
    for image, kind in np.ndindex(scores.shape[:2]):
        order = np.argsort(-scores[image, kind], kind="stable")
        if score_threshold is not None:
            order = order[scores[image, kind, order] > score_threshold.reshape(())]
        selected += [
            (image, kind, box) for box in _survivors(low[image], high[image], order, most, threshold)
        ]
    return np.array(selected, np.int64).reshape(-1, 3)


def _bins(first: int, last: int, count: int) -> list[slice]:
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / count)
    bounds = zip(np.floor(edges[:-1]) + first, np.ceil(edges[1:]) + first, strict=True)
    return [slice(max(int(start), 0), max(int(end), 0)) for start, end in bounds]


@operator("MaxRoiPool", widen=True)
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Array:
    height, width = pooled_shape
    y = np.zeros((len(rois), x.shape[1], height, width), x.dtype)
    scaled = rois[:, 1:] * spatial_scale
    boxes = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int64).tolist()
    for pooled, image, (left, top, right, bottom) in zip(y, rois[:, 0].astype(np.intp), boxes, strict=True):
        for i, rows in enumerate(_bins(top, bottom, height)):
            for j, columns in enumerate(_bins(left, right, width)):
                if (region := x[image, :, rows, columns]).size:
                    pooled[:, i, j] = region.max((1, 2))
    return y
