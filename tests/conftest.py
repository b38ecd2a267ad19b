import gc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from quantkit.formats.programs import export_program
from quantkit.formats.source import open_source
from quantkit.graph.structure import check_structure
from quantkit.ops.versions import stamp_versions
from quantkit.pipeline.start import prepare_task
from quantkit.recipe import Recipe
from quantkit.runtime.runner import Runner
from quantkit.tasks import direct
from tests.builder import ranges_from_every_sample

# Every run draws the same examples, and none is judged by the clock.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Spare the collector the thousands of tests and their modules, which live as long as the run."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def latency_from_one_call():
    """No test judges a latency, so none waits for a steady one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(direct, "_TIMING_SECONDS", 0)
        patch.setattr(direct, "_BRIEF_TIMING_SECONDS", 0)
        yield


@pytest.fixture
def every_sample_sets_ranges():
    with ranges_from_every_sample():
        yield


@pytest.fixture(scope="module")
def canonical():
    """From a model's bytes and settings to its simplified graph, and that graph's bytes."""
    with Runner(jobs=1) as runner:

        def simplified(content, **settings):
            model = prepare_task(open_source(content), None, Recipe(**settings), runner, has_statistics=True).model
            check_structure(model)
            stamp_versions(model)
            return model, Path(export_program(model, runner, "the model").path).read_bytes()

        yield simplified
