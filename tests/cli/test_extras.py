"""An extra installs on every platform that LiteRT has: a package with no wheel there is left out by a marker."""

import tomllib

import pytest
from packaging.requirements import Requirement

from quantkit.targets import runtimes
from tests.processes import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
SCARCE = {"tflite-micro", "ethos-u-vela", "tflite-runtime", "tensorflow"}


@pytest.mark.parametrize(
    ("system", "machine", "python", "without_wheel"),
    [
        ("linux", "x86_64", "3.11", set()),
        ("linux", "x86_64", "3.14", {"tflite-runtime", "ethos-u-vela"}),
        ("linux", "aarch64", "3.11", {"tflite-micro"}),
        ("darwin", "arm64", "3.12", {"tflite-micro", "tflite-runtime"}),
        ("win32", "AMD64", "3.11", {"tflite-micro", "tflite-runtime"}),
        ("win32", "ARM64", "3.13", SCARCE),
    ],
)
def test_markers_leave_out_what_has_no_wheel(system, machine, python, without_wheel):
    environment = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    for extra in ("micro", "ethos-u", "tflite-runtime", "tensorflow"):
        for requirement in map(Requirement, EXTRAS[extra]):
            if requirement.name in SCARCE:
                installed = not requirement.marker or requirement.marker.evaluate(environment)
                assert installed == (requirement.name not in without_wheel), (extra, requirement.name)


def test_the_hint_says_when_installing_would_not_help(monkeypatch):
    monkeypatch.setattr(runtimes.platform, "machine", lambda: "arm64")
    assert "only for Linux on x86-64" in runtimes.install_hint("micro")
    assert "only for" not in runtimes.install_hint("audio")
