"""Patterns of nodes, and the native steps that stand for them. A rule gives None where it does not fit."""
