import pytest
from hypothesis import settings

from sonnx_q import _native

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=_native.targets())
def isa(request, monkeypatch):
    """Runs a test on every instruction set that this CPU has."""
    monkeypatch.setenv("SONNX_Q_ISA", request.param)
