"""file.py:function, the one kind of source that runs the user's code."""

import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError, listed

SCRIPT = re.compile(r"(.+\.py)(?::(\w*))?")
_END = object()


@contextmanager
def _running(path: Path) -> Iterator[None]:
    """The user's code runs inside this, which turns its errors into a message with the script's line."""
    try:
        with redirect_stdout(sys.stderr):  # Standard output is for results.
            yield
    except QuantkitError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise QuantkitError(f"{path.name} failed{where}: {type(error).__name__}: {error}") from error


def call_function(path: Path, name: str | None, files: ExitStack) -> Any:
    """What the function returns, which may be anything that `data` takes."""
    if not path.is_file():
        raise QuantkitError(f"The script {path} does not exist. Check the path.")
    if not name:
        raise QuantkitError(f"Say which function gives the samples: {path}:FUNCTION.")
    path = path.resolve()
    spec = importlib.util.spec_from_file_location(f"_quantkit_samples_{path.stem}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # Dataclasses and pickle look a class's module up there.
    sys.path.insert(0, str(path.parent))  # As when it runs as a script, it can import its neighbours.
    files.callback(sys.path.remove, str(path.parent))
    with _running(path):
        spec.loader.exec_module(module)
        if not hasattr(module, name):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
            raise QuantkitError(f"{path.name} has no function {name}; it has {listed(own) or 'none'}.")
        data = getattr(module, name)
        data = data() if callable(data) else data
    if data is None:
        raise QuantkitError(f"{path.name}:{name} returned nothing. Yield the samples, or return them.")
    return _guarded(data, path) if isinstance(data, Iterator) else data


def _guarded(items: Iterator[Any], path: Path) -> Iterator[Any]:
    """A generator's code runs as each item is taken, so each step needs the same care as the call."""
    while True:
        with _running(path):
            item = next(items, _END)
        if item is _END:
            return
        yield item
