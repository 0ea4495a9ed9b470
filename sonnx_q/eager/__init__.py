"""Tensors, the tape, and gradients."""

from sonnx_q.eager import gradient_operator  # noqa: F401 (registers it)
