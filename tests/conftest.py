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
