"""The walkthrough's examples run, and print what the page shows."""

import re
import shutil
import sys

import pytest

from scripts.write_walkthrough import PAGE, refreshed

NUMBER = re.compile(r"[-+]?\d+(?:\.\d+)?")
# Timings differ between machines, and one changed answer in 500 rewords the sentence on top-1. The demo's classifier is
# so sure that one sample makes most of its divergence, and so of the gains and of how far a search must go.
UNSTABLE = re.compile(r"Latency.*|.*95% interval.*|KL divergence.*|(Met|Within) --min-sqnr.*")
GAIN = re.compile(r"\S+(?=  (kept|dropped)$)")


def is_alike(shown, printed):
    """The same words, and numbers as close as those of two processors' kernels."""
    if UNSTABLE.fullmatch(shown) and UNSTABLE.fullmatch(printed):
        return True
    shown, printed = GAIN.sub("", shown), GAIN.sub("", printed)
    if NUMBER.sub("#", shown).split() != NUMBER.sub("#", printed).split():
        return False
    numbers = [[float(number) for number in NUMBER.findall(line)] for line in (shown, printed)]
    return numbers[1] == pytest.approx(numbers[0], rel=0.02, abs=2)


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("bash"), reason="the examples are for a Unix shell")
@pytest.mark.slow
def test_the_walkthrough_shows_what_its_examples_print(tmp_path):
    page = PAGE.read_text("utf-8")
    today = refreshed(page, tmp_path)
    assert (tmp_path / "tuned.tflite").exists()
    for shown, printed in zip(page.splitlines(), today.splitlines(), strict=False):
        assert is_alike(shown, printed), f"It now prints {printed!r}. Run: python -m scripts.write_walkthrough"
    assert page.count("\n") == today.count("\n")


def test_last_digits_may_differ_but_not_results():
    assert is_alike("output_0   37.6  0.99991", "output_0  37.2 0.99990")
    assert not is_alike("output_0   37.6  0.99991", "output_0   31.0  0.99991")
    assert not is_alike("equalization +0.8 kept", "equalization +0.8 dropped")
