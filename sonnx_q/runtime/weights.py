"""What all plans of one model share."""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from sonnx_q.formats.dtypes import Array
from sonnx_q.kernels.kernel import Weights
from sonnx_q.kernels.machine import PackedWeights, new_engine


class SharedWeights:
    """They are copies, which outlive the model's file."""

    def __init__(self, threads: int | None) -> None:
        self.engine = new_engine(threads)
        self._packed: dict[Hashable, PackedWeights] = {}
        self._tables: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()  # plans keep them alive

    def packed(self, key: Hashable, make: Callable[[], Weights]) -> PackedWeights:
        if key not in self._packed:
            self._packed[key] = make().packed(self.engine)
        return self._packed[key]

    def table(self, key: Hashable, make: Callable[[], Array]) -> Array:
        """A constant that steps read as it is, such as an embedding table."""
        if (found := self._tables.get(key)) is None:
            found = self._tables[key] = np.array(make(), order="C")
        return found
