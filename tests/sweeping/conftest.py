import pytest

from quantkit.sweeping import timing


@pytest.fixture(autouse=True, scope="package")
def turns_of_one_call():
    """No test judges a latency, so none waits for a steady one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "_TURN_SECONDS", 0)
        yield
