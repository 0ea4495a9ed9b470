"""The native steps that definitions dispatch to, each with the signature of its NumPy function."""
