from hypothesis import HealthCheck, settings

# Every run draws the same examples, and none is judged by the clock.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
