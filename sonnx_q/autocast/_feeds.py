"""The forms that `calibration_data` may take."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array


def feeds_of(data: Any) -> Iterator[Any]:
    """One feed at a time, from a feed, an iterable of feeds, an .npz file or a folder of them."""
    feed = None
    for feed in _listed(data):
        yield read_npz(Path(feed)) if isinstance(feed, str | os.PathLike) else feed
    if feed is None:
        raise InputError("calibration_data holds no feed")


def _listed(data: Any) -> Iterable[Any]:
    if isinstance(data, str | os.PathLike):
        return sorted(Path(data).glob("*.npz")) if Path(data).is_dir() else [data]
    if isinstance(data, Mapping | np.ndarray):
        return [data]
    if hasattr(data, "get_next"):  # the calibration readers of ONNX Runtime and ModelOpt
        return iter(data.get_next, None)
    if not isinstance(data, Iterable):
        raise InputError(f"calibration_data is of type {type(data).__name__}; expected feeds or a path")
    return data


def read_npz(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("save each input under its name with numpy.savez")
            file.seek(0)
            return dict(np.load(file))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not an .npz file of arrays: {error}") from error
