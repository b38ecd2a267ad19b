import pytest
from hypothesis import HealthCheck, settings

from tests.builder import ranges_from_every_sample

# Every run draws the same examples, and none is judged by the clock.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def every_sample_sets_ranges():
    with ranges_from_every_sample():
        yield
