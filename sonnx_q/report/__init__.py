"""Tools that turn models into findings."""

from sonnx_q.report.comparison import compare
from sonnx_q.report.findings import Comparison, LayerFinding, NonFinite, OutputFinding, RangeFinding

__all__ = ["Comparison", "LayerFinding", "NonFinite", "OutputFinding", "RangeFinding", "compare"]
