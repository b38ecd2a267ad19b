import pytest

from tests.report.browser import CHROMIUM, chromium


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright")
    if CHROMIUM is None:
        pytest.skip("Chromium is not on PATH")
    with chromium() as opened:
        yield opened
