"""Measurements beside peers. Each module is a command."""
