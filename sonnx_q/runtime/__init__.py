"""Compile a normalized graph into a native plan."""
