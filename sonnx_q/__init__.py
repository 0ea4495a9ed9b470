"""A two-way bridge between a SINGA-style training framework and ONNX, made for quantized models.

A model is given as a path or as an `onnx.ModelProto`, which is left unchanged. One that cannot be read raises
`InvalidModelError`, and one that needs what sonnx_q lacks `UnsupportedError`.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from sonnx_q._moved import MovedModules
from sonnx_q.errors import InputError, InvalidModelError, SonnxError, UnsupportedError

if TYPE_CHECKING:
    from sonnx_q import (
        autocast,
        autograd,
        device,
        generation,
        initializer,
        layer,
        model,
        module,
        opt,
        ort,
        pack,
        quantization,
        report,
        singa_wrap,
        sonnx,
        tensor,
    )
    from sonnx_q.generation.model import LanguageModel
    from sonnx_q.graph.model_files import save
    from sonnx_q.quantization.ptq.api import quantize
    from sonnx_q.report.comparison import compare
    from sonnx_q.sonnx.backend import prepare, run_model, run_node, supports_device
    from sonnx_q.sonnx.frontend import to_onnx

__all__ = [
    "InputError",
    "InvalidModelError",
    "LanguageModel",
    "SonnxError",
    "UnsupportedError",
    "autocast",
    "autograd",
    "compare",
    "device",
    "generation",
    "initializer",
    "layer",
    "model",
    "module",
    "opt",
    "ort",
    "pack",
    "prepare",
    "quantization",
    "quantize",
    "report",
    "run_model",
    "run_node",
    "save",
    "singa_wrap",
    "sonnx",
    "supports_device",
    "tensor",
    "to_onnx",
]

sys.meta_path.insert(0, MovedModules())

_HOMES = {
    "LanguageModel": "generation.model",
    "compare": "report.comparison",
    "prepare": "sonnx.backend",
    "quantize": "quantization.ptq.api",
    "run_model": "sonnx.backend",
    "run_node": "sonnx.backend",
    "save": "graph.model_files",
    "supports_device": "sonnx.backend",
    "to_onnx": "sonnx.frontend",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        """Import on first use, so that `sonnx-q --help` does not wait for NumPy and ONNX."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        globals()[name] = found = getattr(home, name) if name in _HOMES else home
        return found


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
