"""Finds a module under the name that it had in an earlier release, which pickles still use."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "sonnx_q.core": "sonnx_q.eager",
    "sonnx_q.core.backward": "sonnx_q.eager.backward",
    "sonnx_q.core.device": "sonnx_q.eager.device",
    "sonnx_q.core.tensor": "sonnx_q.eager.tensor",
    "sonnx_q.sonnx.imported": "sonnx_q.finetune.imported",
    **{
        f"sonnx_q.autograd.{name}": f"sonnx_q.functional.{name}"
        for name in ("elementwise", "losses", "network", "shapes")
    },
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])
