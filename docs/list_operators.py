"""Write operators.md from the registry: `python docs/list_operators.py`."""

from collections import defaultdict
from pathlib import Path

import onnx

import sonnx_q.eager.gradient_operator  # noqa: F401 (it needs the tape, and so is not among `ops`)
from sonnx_q.graph.repair import newest_opset
from sonnx_q.ops.registry import OPERATORS
from sonnx_q.passes.functions import schema_with_body
from sonnx_q.passes.opsets import OLDEST_OPSET

PAGE = Path(__file__).with_name("operators.md")

INTRODUCTION = f"""\
# Operators

<!-- Written by list_operators.py. Do not edit. -->

The default domain is understood from opset {OLDEST_OPSET} to {newest_opset("")}, each as it was meant.
[Running models](running.md#what-is-not-implemented) lists the few options that are refused.

| Kind | Meaning |
|---|---|
| definition | It has a definition of its own. |
| composition | It is defined by other operators, and has their gradients, and their kernels or its own. |
| function | The same, by the function body that ONNX gives with its schema. |
"""


def page() -> str:
    domains: dict[str, dict[str, str]] = defaultdict(dict)
    for schema in onnx.defs.get_all_schemas():
        has_body = schema_with_body(schema.name, schema.domain)
        domains[schema.domain][schema.name] = "function | of its parts" if has_body else "**missing** |"
    for (domain, name), op in OPERATORS.items():
        defined = f"definition | {'yes' if op.gradient_rule else 'no'}"
        domains[domain][name] = "composition | of its parts" if op.expands else defined
    lines = [INTRODUCTION]
    for domain in sorted(name for name in domains if not name.startswith("sonnx_q")):  # those are private
        lines += [f"## {domain or 'ai.onnx'}\n", "| Operator | Kind | Gradient |", "|---|---|---|"]
        lines += [*(f"| {name} | {cells} |" for name, cells in sorted(domains[domain].items())), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
