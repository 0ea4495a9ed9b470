"""`sonnx-q exec`."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import sonnx_q
from sonnx_q.errors import InputError

# Not imported from `sonnx_q.ort`, which would load NumPy and ONNX only for this process to be replaced.
_SHADOW = Path(sonnx_q.__file__).with_name("ort") / "shadow"


def execute(command: Sequence[str], precision: str | None) -> NoReturn:
    """The program takes over this process, so its signals and its status are its own."""
    if command[0] in ("-m", "-c") or (command[0].endswith(".py") and os.path.isfile(command[0])):
        command = [sys.executable, *command]
    elif not shutil.which(command[0]):
        if not os.path.exists(command[0]):
            raise InputError(f"there is no script or command {command[0]!r}")
        command = [sys.executable, *command]
    settings = {"PYTHONPATH": os.pathsep.join(filter(None, [str(_SHADOW), os.environ.get("PYTHONPATH")]))}
    settings |= {"SONNX_Q_PRECISION": precision} if precision else {}
    os.execvpe(command[0], list(command), os.environ | settings)
