"""What pyproject.toml does not list drops out of the wheel without a word."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def installed_paths():
    for package, folder in {"quantkit": "quantkit", **SETTINGS["package-dir"]}.items():
        for path in (ROOT / folder).rglob("[!.]*"):
            if path.is_file() and path == path.resolve() and "__pycache__" not in path.parts:
                yield Path(*package.split("."), path.relative_to(ROOT / folder))


def test_every_package_is_listed():
    packages = {".".join(path.parent.parts) for path in installed_paths() if path.suffix == ".py"}
    assert packages == set(SETTINGS["packages"])


def test_every_data_file_is_listed():
    listed = SETTINGS["package-data"].items()
    patterns = ["*.py", *(f"{package.replace('.', '/')}/{pattern}" for package, found in listed for pattern in found)]
    assert not [path for path in installed_paths() if not any(map(path.match, patterns))]
