import pytest

from quantkit.tasks import direct


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(direct, "_TIMING_SECONDS", 0)
