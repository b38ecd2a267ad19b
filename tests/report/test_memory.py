"""The report for a microcontroller."""

import re

import pytest

import quantkit
from quantkit.report.findings import findings_of
from quantkit.report.rendering import page
from tests.builder import Net, normal
from tests.runtimes import python_for

SAMPLES = normal(8, 16, 16, 3)


@pytest.fixture(scope="module")
def made():
    net = Net()
    model = net.build(net.conv(net.conv(net.input((1, 16, 16, 3)), 8, name="<i>wide</i>"), 2))
    return model, quantkit.quantize(model, SAMPLES, target="micro", effort="fast", jobs=1)


def cards(html):
    return re.findall(r"<dt>(.*?)</dt>", html)


def test_it_leads_with_ram_and_flash(made):
    html = page(findings_of(made[1]))
    assert cards(html)[0].startswith("RAM") and cards(html)[1] == "Flash" and "Latency" not in cards(html)
    assert f"wide&lt;/i&gt;: {16 * 16 * (3 + 8)} bytes" in html and "<i>wide" not in html
    assert "series budget" not in html


def test_the_budget_is_a_line(made):
    python_for("micro")
    model, unlimited = made
    budget = unlimited.deployment.arena_bytes - 100
    result = quantkit.quantize(model, SAMPLES, target="micro", effort="fast", max_ram=budget, jobs=1)
    html = page(findings_of(result))
    assert "series budget" in html and "the budget of" in html and "Fitting the device" in html
    assert "can lower" not in html and "can lower" in page(findings_of(unlimited))
    # The plot is of the file as it was fitted.
    written = quantkit.inspect(result.to_bytes(), target="micro").ops
    assert sorted(map(int, re.findall(r": (\d+) bytes</title>", html))) == sorted(op.live_bytes for op in written)


def test_compare_on_micro_measures_the_arena(made, tmp_path):
    python_for("micro")
    model, result = made
    comparison = quantkit.compare(
        model, result.to_bytes(), SAMPLES, runtime="micro", report=tmp_path / "r.html", jobs=1
    )
    html = (tmp_path / "r.html").read_text()
    assert comparison.arena_bytes == result.deployment.arena_bytes
    assert cards(html)[:2] == ["RAM", "Flash"] and "RAM along the ops" in html
