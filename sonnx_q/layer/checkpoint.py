"""SINGA's checkpoint: a zip of `tensor_dict.npz` and `states_attr.json`.

What resuming needs is stored as arrays of a third `state_type`, which SINGA passes over. It could not be
a third member of the zip: SINGA extracts them all, deletes the two that it knows, and removes the folder.
"""

import filecmp
import io
import json
import os
import secrets
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sonnx_q.eager.tensor import Tensor, array_from, constant, element_type
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.graph.files import replacing

_ARRAYS, _ATTRIBUTES = "tensor_dict.npz", "states_attr.json"
_MODEL_STATE, _AUX_STATE, _TRAINING_STATE = 0, 1, 2
_TRAINING = "sonnx_q:training"


class Checkpoint(NamedTuple):
    states: Mapping[str, Tensor]
    aux_states: Mapping[str, Any]
    training: Mapping[str, Any]
    """Dicts, lists, numbers, strings, arrays and Tensors, nested in any way. It is empty in SINGA's files."""


def flattened(tree: Any) -> dict[str, Array]:
    """The arrays of a tree, and its JSON in which each of them is replaced by its name."""
    arrays: dict[str, Array] = {}

    def encoded(x: Any) -> Any:
        if isinstance(x, Tensor | np.ndarray):
            arrays[name := f"{_TRAINING}:{len(arrays)}"] = array_from(x)
            return {"tensor" if isinstance(x, Tensor) else "array": name}
        if isinstance(x, Mapping):
            return {"dict": [[encoded(key), encoded(item)] for key, item in x.items()]}
        if isinstance(x, list | tuple):
            return {"list" if isinstance(x, list) else "tuple": [encoded(item) for item in x]}
        if isinstance(x, int | float | str | np.integer | np.floating | np.bool_ | None):
            return x.item() if isinstance(x, np.generic) else x
        raise InputError(f"a checkpoint cannot hold a {type(x).__name__}")

    text = json.dumps(encoded(tree))
    return arrays | {_TRAINING: np.frombuffer(text.encode(), np.uint8)}


def _nested(tensors: Mapping[str, Tensor]) -> Any:
    def decoded(tagged: dict[str, Any]) -> Any:
        [(kind, content)] = tagged.items()
        if kind in ("tensor", "array"):
            return tensors[content] if kind == "tensor" else tensors[content].data
        return {"dict": dict, "list": list, "tuple": tuple}[kind](content)

    return json.loads(tensors[_TRAINING].data.tobytes(), object_hook=decoded) if tensors else {}


def _exists_already(path: Path) -> InputError:
    return InputError(f"{path} exists already; remove it, or choose another name")


def write(path: Path, checkpoint: Checkpoint) -> None:
    """The file appears whole or not at all."""
    if path.exists():
        raise _exists_already(path)
    states, aux_states, training = checkpoint
    if clashes := states.keys() & aux_states.keys():
        raise InputError(f"the aux state {min(clashes)!r} has the name of one of the model's states")
    arrays, attributes = {}, {}
    for kind, group in (
        (_MODEL_STATE, states),
        (_AUX_STATE, aux_states),
        (_TRAINING_STATE, flattened(training)),
    ):
        for name, given in group.items():
            x = constant(array_from(given))
            # An .npy file cannot name the types of ml_dtypes, all of which float32 holds exactly.
            arrays[name] = x.data.astype(FLOAT32) if x.data.dtype.isbuiltin == 2 else x.data
            dtype = x.dtype if isinstance(x.dtype, int) else x.dtype.name
            attributes[name] = {"state_type": kind, "shape": x.shape, "dtype": dtype}
    try:
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_ATTRIBUTES), json.dumps(attributes))
            with archive.open(_ARRAYS, "w", force_zip64=True) as member:
                _write_arrays(member, arrays)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"cannot write {path}: {error}") from error


def _write_arrays(file: Any, arrays: Mapping[str, Any]) -> None:
    """As `np.savez`, which would take a state named "file" for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read(path: Path) -> Checkpoint:
    """Nothing is unpickled, and nothing is extracted to disk."""
    groups: dict[int, dict[str, Tensor]] = {_MODEL_STATE: {}, _AUX_STATE: {}, _TRAINING_STATE: {}}
    try:
        with zipfile.ZipFile(path) as archive:
            attributes = json.loads(archive.read(_ATTRIBUTES))
            with np.load(io.BytesIO(archive.read(_ARRAYS)), allow_pickle=False) as arrays:
                for name, facts in attributes.items():
                    groups[facts["state_type"]][name] = Tensor(
                        data=arrays[name], dtype=element_type(facts["dtype"])
                    )
        training = _nested(groups[_TRAINING_STATE])
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
    ) as error:
        raise InputError(f"{path} is not a checkpoint of plain arrays: {error}") from error
    return Checkpoint(groups[_MODEL_STATE], groups[_AUX_STATE], training)


def _beside(path: Path, rank: int) -> Path:
    return path.with_name(f"{path.name}.rank{rank}")


def write_as_rank(rank: int, path: Path, checkpoint: Checkpoint) -> None:
    """No rank waits for another, so any of them may save, to one path or to several.

    The first to finish takes the path. One that has something else to say of that moment writes beside it.
    """
    draft = path.with_name(f".sonnx-q-{secrets.token_hex(8)}.part")
    try:
        write(draft, checkpoint)
        try:
            os.link(draft, path)
        except FileExistsError:
            if filecmp.cmp(draft, path, shallow=False):
                return
            if read(path).training.get("moment") != checkpoint.training["moment"]:
                raise _exists_already(path) from None
            draft.replace(_beside(path, rank))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)


def read_as_rank(rank: int, path: Path) -> Checkpoint:
    """A file beside it counts only if it is of the same moment, and not left from an earlier one."""
    shared = read(path)
    if (moment := shared.training.get("moment")) and _beside(path, rank).exists():
        own = read(_beside(path, rank))
        return own if own.training.get("moment") == moment else shared
    return shared
