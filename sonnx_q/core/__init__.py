"""The operator registry, and the one path through which operators are computed and recorded."""
