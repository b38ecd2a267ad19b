"""Progress bars on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext


@contextmanager
def progress_bar(
    title: str, total: int | None, show: bool | None, unit: str = "samples"
) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar. With `show` unset, bars appear in terminals and notebooks."""
    if show is None:
        show = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    if not show:
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(desc=title, total=total, unit=f" {unit}", leave=False, file=sys.stderr) as bar:
        yield bar.update


def bars_cleared() -> AbstractContextManager[object]:
    """Take the bars off the terminal while a line is printed, and draw them again below it."""
    if "tqdm" not in sys.modules:
        return nullcontext()
    from tqdm import tqdm

    return tqdm.external_write_mode(file=sys.stderr)
