"""Mend the flaws of real files that leave their meaning plain, and refuse the rest."""

import onnx_ir as ir

from sonnx_q.errors import InvalidModelError


def repair(model: ir.Model) -> None:
    try:
        model.graph.sort()
    except ValueError as error:
        raise InvalidModelError(f"the graph has a cycle: {error}") from error
