"""Take the place of the package `onnxruntime`. Its tools, such as its quantizer, stay the real one's."""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from sonnx_q.ort import errors

SHADOW = str(Path(__file__).with_name("shadow"))
"""With this folder first on its path, any Python process gets the stand-in, and finds its version."""
_NAME = "onnxruntime"
_SESSIONS, _STATE = f"{_NAME}.capi.onnxruntime_inference_collection", f"{_NAME}.capi._pybind_state"


def install() -> None:
    """Make later imports of `onnxruntime` get `sonnx_q.ort`, whether or not the real package is installed.

    It holds in this process, and in those that `multiprocessing` starts from it. A module that has imported
    the real one before keeps it. `sonnx-q exec` does the same for a program that is not edited.

    Example:
        >>> ort.install()
        >>> import onnxruntime
        >>> onnxruntime.InferenceSession is ort.InferenceSession
        True
    """
    if SHADOW not in sys.path:
        sys.path.insert(0, SHADOW)
    if hasattr(sys.modules.get(_NAME), "_stands_in"):
        return
    api = importlib.import_module(__package__ or "")
    names = {name: getattr(api, name) for name in (*api.__all__, "__version__")}
    real = PathFinder.find_spec(_NAME, [folder for folder in sys.path if folder != SHADOW])
    folders = list(real.submodule_search_locations or ()) if real and real.origin else []
    names |= {"__all__": api.__all__, "__file__": real.origin if real and folders else api.__file__}
    package = _register(_NAME, names | {"_stands_in": True, "__getattr__": _missing}, folders)
    if not folders:
        _register(f"{_NAME}.capi", {}, [])
        kinds = {name: x for name, x in vars(errors).items() if isinstance(x, type)}
        for name in errors.HOME, _STATE:
            _register(name, names | kinds)
    package.capi = capi = importlib.import_module(f"{_NAME}.capi")  # type: ignore[attr-defined]
    vars(capi).setdefault("__getattr__", _submodule_of_capi)
    capi.onnxruntime_inference_collection = _register(  # type: ignore[attr-defined]
        _SESSIONS, names | {"Session": api.InferenceSession}
    )


def _register(name: str, contents: dict[str, Any], folders: list[str] | None = None) -> ModuleType:
    spec = ModuleSpec(name, None, origin=contents.get("__file__"))
    spec.submodule_search_locations = folders
    sys.modules[name] = module = module_from_spec(spec)
    vars(module).update(contents)
    return module


def _submodule_of_capi(name: str) -> ModuleType:
    """The real package imports these with itself. They take a while to load, and few programs want them."""
    if (module := f"{_NAME}.capi.{name}") not in (errors.HOME, _STATE):
        raise AttributeError(f"module '{_NAME}.capi' has no attribute {name!r}")
    return importlib.import_module(module)


def _missing(name: str) -> Any:
    raise AttributeError(f"sonnx_q.ort stands in for {_NAME}, and has no {name!r}")
