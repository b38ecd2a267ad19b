"""What `save_c_array` returns, and what it needs of the run that made the model."""

import mmap
from dataclasses import dataclass, field

from quantkit.data.output_classes import OutputClasses
from quantkit.files import PathLike
from quantkit.formats.c_array import check_c_array, write_c_array
from quantkit.formats.c_header import Findings
from quantkit.results.base import Result
from quantkit.runtime.runner import Runner
from quantkit.targets.deployment import Deployment
from quantkit.targets.self_test import NoSelfTest, Trial, make_self_test


@dataclass(frozen=True, kw_only=True)
class SelfTest:
    """A check that firmware can run, on an input that the header generates."""

    expected_from: str
    """micro, or litert if Micro did not run the model."""
    calls: int
    """How often it calls the model: once, unless that has state."""
    tolerances: tuple[float | None, ...]
    """For each output, how far a stored value may be off. None for an output that is not compared."""
    faults_planted: int
    """How many copies of the model it was tried on, each with an eighth of one layer's weights zeroed."""
    faults_noticed: int
    """How many of those it failed, as it should."""


@dataclass(frozen=True, kw_only=True)
class CArray(Result):
    """The C files that were written."""

    source: str
    """The path of the array."""
    header: str
    """The path of its header."""
    class_names: int
    """How many the header has."""
    class_names_skipped: str
    """If there were names that it does not have: why."""
    self_test: SelfTest | None
    """None if none could be made."""
    self_test_skipped: str
    """If there is no self-test: why."""


@dataclass(frozen=True)
class Firmware:
    """Writes a model's C files. The self-test is made only then, since it runs the model hundreds of times."""

    classes: OutputClasses = field(default_factory=OutputClasses)
    multiplications: int = 0
    jobs: int | None = None
    timeout: float | None = None
    runtime_python: PathLike | None = None

    @classmethod
    def of(cls, classes: OutputClasses, multiplications: int, runner: Runner) -> "Firmware":
        return cls(classes, multiplications, runner.jobs, runner.timeout, runner.runtime_python)

    def write(self, content: bytes | mmap.mmap, path: PathLike, deployment: Deployment) -> CArray:
        source, header = check_c_array(path)
        trial, reason = None, ""
        try:
            trial = self._self_test(content, deployment)
        except NoSelfTest as refusal:
            reason = str(refusal)
        findings = Findings(
            arena_bytes=deployment.uncompiled_arena_bytes or (None if deployment.vela else deployment.arena_bytes),
            compiled_arena_bytes=deployment.arena_bytes if deployment.vela else None,
            is_arena_estimated=bool(deployment.arena_estimated),
            deployed_ops=deployment.ops_to_register,
            class_names=self.classes.names,
            self_test=trial.vectors if trial else reason,
        )
        write_c_array(content, path, findings)
        return CArray(
            source=str(source),
            header=str(header),
            class_names=len(self.classes.names),
            class_names_skipped=self.classes.skipped,
            self_test=_described(trial) if trial else None,
            self_test_skipped=reason,
        )

    def _self_test(self, content: bytes | mmap.mmap, deployment: Deployment) -> Trial:
        if not deployment.verified_on:
            raise NoSelfTest("no runtime on this computer ran the model")
        runtime = "micro" if deployment.verified_on == "micro" else "litert"
        with Runner(self.jobs, self.timeout, runtime_python=self.runtime_python) as runner:
            return make_self_test(content, runtime, self.multiplications, runner)


def _described(trial: Trial) -> SelfTest:
    tolerances = {expected.position: expected.each or 0.0 for expected in trial.vectors.expectations}
    return SelfTest(
        expected_from=trial.vectors.runtime,
        calls=trial.vectors.calls,
        tolerances=tuple(map(tolerances.get, range(trial.outputs))),
        faults_planted=len(trial.excesses),
        faults_noticed=trial.noticed,
    )
