import pytest

from quantkit.evaluation import review


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(review, "_TIMING_SECONDS", 0)
