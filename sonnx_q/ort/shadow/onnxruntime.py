"""Whoever imports this gets what `install` puts in its place."""

from sonnx_q.ort import install

install()
