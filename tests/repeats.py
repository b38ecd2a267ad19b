"""Spares the run with every extra those tests that the run with the core alone has already settled.

A test file is settled if it never looked for a package that was missing, and started no program but quantkit's workers.
More packages cannot change what such a file does. Its tests that were skipped or left out still run.
"""

import sys
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--write-settled", type=Path, metavar="FILE", help="List the tests that no extra could change.")
    parser.addoption("--skip-settled", type=Path, metavar="FILE", help="Leave out the tests in that list.")


def pytest_configure(config):
    if path := config.getoption("--write-settled"):
        config.pluginmanager.register(Watcher(path))


def pytest_collection_modifyitems(config, items):
    if path := config.getoption("--skip-settled"):
        settled = set(path.read_text(encoding="utf-8").splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in settled])
        items[:] = [item for item in items if item.nodeid not in settled]


class Watcher:
    def __init__(self, path):
        self.path = path
        self.reached_out = False
        self.reaching_files = set()
        self.passed = []
        sys.meta_path.append(self)
        sys.addaudithook(self.audit)

    def find_spec(self, name, path, target=None):
        """As the last finder, it is asked only for what the others lack."""
        self.reached_out |= path is None

    def audit(self, event, arguments):
        if event == "subprocess.Popen" and "quantkit_worker" not in str(arguments[1]):
            self.reached_out = True

    def note(self, nodeid):
        """Charges the file with all that happened since the last note."""
        if self.reached_out:
            self.reaching_files.add(file_of(nodeid))
        self.reached_out = False

    def pytest_collectreport(self, report):
        self.note(report.nodeid)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        # Under xdist, only the report reaches the process that writes the list.
        self.note(item.nodeid)
        report = yield
        report.reaches_out = file_of(item.nodeid) in self.reaching_files
        return report

    def pytest_runtest_logreport(self, report):
        if getattr(report, "reaches_out", True):
            self.reaching_files.add(file_of(report.nodeid))
        if report.when == "call" and report.passed:
            self.passed.append(report.nodeid)

    def pytest_sessionfinish(self, session):
        if not hasattr(session.config, "workerinput"):
            settled = (nodeid for nodeid in self.passed if file_of(nodeid) not in self.reaching_files)
            self.path.write_text("\n".join(settled), encoding="utf-8")


def file_of(nodeid):
    return nodeid.partition("::")[0]
