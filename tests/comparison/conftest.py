import pytest

from quantkit.comparison import review


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(review, "_TIMING_SECONDS", 0)
