"""Progress bars on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_TIME_LEFT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, about {remaining} left"
_MOST_OF_THE_REST = 0.9


@contextmanager
def progress_bar(
    title: str, total: float | None, show: bool | None, unit: str = "samples", form: str | None = None
) -> Iterator[Callable[[float], object]]:
    """Yield a function that advances the bar. With `show` unset, bars appear in terminals and notebooks."""
    if show is None:
        show = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    if not show:
        yield lambda _: None
        return
    from tqdm import tqdm

    smoothing = 0 if form else 0.3
    with tqdm(
        desc=title, total=total, unit=f" {unit}", bar_format=form, smoothing=smoothing, leave=False, file=sys.stderr
    ) as bar:
        yield bar.update


@contextmanager
def time_left_bar(title: str, work: float, show: bool | None) -> Iterator[Callable[[float], object]]:
    """For steps of unlike length, whose total is an estimate. If they outlast that, the bar stays short of its end."""
    done = 0.0
    with progress_bar(title, work, show, form=_TIME_LEFT) as update:

        def advance(step: float) -> None:
            nonlocal done
            step = min(step, _MOST_OF_THE_REST * (work - done))
            done += step
            update(step)

        yield advance


def bars_cleared() -> AbstractContextManager[object]:
    """Take the bars off the terminal while a line is printed, and draw them again below it."""
    if "tqdm" not in sys.modules:
        return nullcontext()
    from tqdm import tqdm

    return tqdm.external_write_mode(file=sys.stderr)
