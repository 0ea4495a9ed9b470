"""The element types that native steps take. These are sets, because a dtype compares equal to None."""

import numpy as np

from sonnx_q.formats.dtypes import E2M1, E4M3, E5M2, E8M0, FLOATS, INT4, INT8, UINT4, UINT8

MOST_AXES = 8
BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)

BYTES = {INT8, UINT8}
NIBBLES = {E2M1, INT4, UINT4}
CODES = {*BYTES, *NIBBLES, E4M3, E5M2, np.dtype(np.int16), np.dtype(np.uint16)}
"""What floats can be quantized to."""
WIDENING = {*FLOATS, *CODES, E8M0, BOOL, INT32}
"""What converts to float32."""
WHOLE = {INT64, INT32, BOOL}
MOVABLE = {*WIDENING, INT64, *map(np.dtype, (np.float64, np.uint32, np.uint64))}
