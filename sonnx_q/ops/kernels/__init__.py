"""The native steps that definitions borrow, each behind the signature of the NumPy function it stands for."""
