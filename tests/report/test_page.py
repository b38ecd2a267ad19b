import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import quantkit
from quantkit.cli.main import run
from quantkit.evaluation.classes import paired_change
from quantkit.report.findings import findings_of
from quantkit.report.rendering import page
from quantkit.results.comparison import Check
from quantkit.results.diagnosis import Distribution
from quantkit.results.tuning import Trial, TunedModel
from tests.builder import Net, normal
from tests.report.browser import visit

SCRIPT = "<script>alert(1)</script>"
PICTURE = '"><img src=a.png onerror=b>'
X = normal(24, 8, 8, 3)


def hostile_model():
    net = Net()
    x = net.conv(net.input([1, 8, 8, 3], "</title></svg>{{7*7}}"), 4, activation=1, name=SCRIPT)
    x = net("RESHAPE", net.conv(x, 2, name="\x1b[2J\u202e"), [1, 128], shape=[1, 128], name="flat")
    return net.build(net.dense(x, 3, name=PICTURE))


@pytest.fixture(scope="module")
def made():
    return quantkit.quantize(hostile_model(), X, effort="fast", keep_float="RESHAPE")


@pytest.fixture(scope="module")
def compared(made, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    data = quantkit.Samples(X, labels=np.arange(24) % 3, class_names=["<b>cat", "<b>dog", "<b>eel"])
    return quantkit.compare(hostile_model(), made, data, report=path, report_samples=True), path


def shown(browser, folder, findings):
    (folder / "page.html").write_text(page(findings), encoding="utf-8")
    seen = visit(browser, folder / "page.html")
    assert (seen.requests, seen.problems) == ([], [])
    return seen.page


def overflows(opened):
    return opened.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_the_page_in_a_browser(browser, compared, made):
    comparison, path = compared
    seen = visit(browser, path)
    seen.page.click("#layers summary")
    verdict, text = seen.page.inner_text("#verdict"), seen.page.inner_text("body")
    for figure in (
        f"{comparison.quantized_top1:.2f}%",
        f"{comparison.measures[0].value:.3g}",
        f"{made.size_bytes / 1e3:.1f} KB",
    ):
        assert figure in verdict
    layers = comparison.diagnosis.layers
    assert seen.page.locator("#layers .total circle").count() == len(layers) == 5
    heights = seen.page.eval_on_selector_all("#layers .total circle", "dots => dots.map(dot => dot.cy.baseVal.value)")
    assert np.corrcoef(heights, [layer.sqnr_db for layer in layers])[0, 1] < -0.999
    for drawn in ("#layers .total path", "#sensitive .values path", "#sensitive .range path"):
        assert seen.page.locator(drawn).first.bounding_box()["width"] > 100
    assert seen.page.eval_on_selector_all("#changed img", "all => all.map(one => one.naturalWidth)") == [8] * 8
    assert next(op.reason for op in made.ops if op.reason) in seen.page.inner_text("#precision")
    for name in (SCRIPT, PICTURE, "</title></svg>{{7*7}}", "\\x1b[2J\\u202e", "<b>"):
        assert name in text
    assert seen.page.locator("script, img:not([src^='data:'])").count() == 0
    assert (seen.requests, seen.problems) == ([], [])
    assert not overflows(seen.page)
    assert not overflows(visit(browser, path, width=400).page)


@pytest.mark.parametrize("count", [600, 5000])
def test_a_large_model_stays_small(browser, compared, made, tmp_path, count):
    findings = findings_of(compared[0])
    layers = [replace(findings.diagnosis.layers[1], name=f"{n};" + "block/é&" * 200) for n in range(count)]
    layers[-7] = replace(layers[-7], name="the worst", own_sqnr_db=3.0)
    ops = tuple(made.ops[n % len(made.ops)] for n in range(count))
    opened = shown(browser, tmp_path, replace(findings, ops=ops, diagnosis=replace(findings.diagnosis, layers=layers)))
    assert (tmp_path / "page.html").stat().st_size < 3e6
    assert opened.evaluate("document.body.scrollHeight") < 4000
    assert "the worst" in opened.text_content("#layers table")
    assert not overflows(opened)


def test_odd_ranges_and_a_lone_layer(browser, compared, tmp_path):
    findings = findings_of(compared[0])
    layer = findings.diagnosis.layers[1]
    ends = [(0, 0), (5, 5), (-3e38, 1), (1e-30, 2e-30), (-np.inf, 0)]
    odd = [replace(layer, range=None, histogram=Distribution(*pair, (3, 0, 1))) for pair in ends]
    for layers, plots in ((odd, 4), ([layer], 1)):
        diagnosis = replace(findings.diagnosis, layers=layers, sensitivities=())
        assert shown(browser, tmp_path, replace(findings, diagnosis=diagnosis)).locator(".suspect svg").count() == plots


def test_the_trade_off(browser, made, tmp_path):
    trials = [
        Trial(raised_ops=n, size_bytes=900 + n, cost=1 + n / 9, sqnr_db=10.0 + n, finished=n > 2, chosen=n == 4)
        for n in range(5)
    ]
    tuned = TunedModel(
        model=made,
        met=False,
        summary="It came within 6 dB.",
        checks=(Check(budget="min_sqnr", limit=20, value=14, margin=0.5, verdict="missed"),),
        checked_on="held-out",
        checked_samples=8,
        raised=("0#1",),
        tradeoff=tuple(trials),
        warnings=(),
    )
    opened = shown(browser, tmp_path, findings_of(tuned))
    assert opened.inner_text("h1") == "The budget was missed"
    assert [opened.locator(f"#tradeoff .{kind} circle").count() for kind in ("proxy", "total", "chosen")] == [3, 1, 1]
    assert "It came within 6 dB." in tuned._repr_html_()


@pytest.mark.parametrize(
    ("changes", "tone", "words"),
    [
        ({"top1_change": paired_change(5, 4, 2000)}, "good", "No measurable loss"),
        ({"top1_change": paired_change(0, 0, 20)}, "fair", "is possible"),
        ({"top1_change": paired_change(20, 0, 2000)}, "fair", "fell by 1.00"),
        ({"top1_change": paired_change(200, 0, 2000)}, "bad", "fell by 10.00"),
        ({"top1_change": None, "warnings": ("Odd.",)}, "fair", "with warnings"),
        ({"top1_change": paired_change(5, 4, 2000), "float_at_chance": True}, "fair", "No verdict"),
        ({"top1_change": paired_change(5, 4, 2000), "held_out": False}, "fair", "No verdict"),
        ({"top1_change": paired_change(5, 4, 2000), "far": True}, "bad", "far from"),
        ({"missed": ("Too low.",)}, "bad", "missed"),
    ],
)
def test_the_verdict(compared, changes, tone, words):
    verdict = findings_of(replace(compared[0], **{"warnings": (), "float_at_chance": False, **changes})).verdict
    assert verdict.tone == tone
    assert words in verdict.headline


def test_results_display_in_a_notebook(compared, made):
    cells = [result._repr_html_() for result in (compared[0], made, quantkit.inspect(hostile_model()))]
    assert f"{compared[0].sqnr_db:.1f}" in cells[0]
    assert all("&lt;img" in cell and "<img" not in cell and "<script" not in cell for cell in cells)


def test_quantize_writes_both_files_and_the_same_model(tmp_path, made):
    report, explorer = tmp_path / "a.html", tmp_path / "a.json"
    again = quantkit.quantize(hostile_model(), X, recipe=made.recipe, report=report, explorer=explorer)
    assert again.to_bytes() == made.to_bytes()
    assert 'id="sensitive"' in report.read_text(encoding="utf-8")
    assert json.loads(explorer.read_text())["main"]["results"][SCRIPT]["value"] > 20


def test_a_report_without_samples(tmp_path):
    quantkit.quantize(hostile_model(), scheme="float16", report=tmp_path / "a.html")
    assert "Accuracy was not checked" in (tmp_path / "a.html").read_text(encoding="utf-8")
    with pytest.raises(quantkit.QuantkitError, match="`data="):
        quantkit.quantize(hostile_model(), scheme="float16", explorer=tmp_path / "a.json")


@pytest.mark.parametrize(
    ("option", "name", "message"),
    [("report", "no/a.html", "does not exist"), ("report", "a.npz", ".html"), ("explorer", "a.html", ".json")],
)
def test_a_bad_path_is_refused_before_any_sample_is_read(tmp_path, option, name, message):
    model, path = hostile_model(), {option: tmp_path / name}
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.quantize(model, lambda: pytest.fail("read"), **path)
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.compare(model, model, lambda: pytest.fail("read"), **path)


def test_the_demo_writes_a_report_and_a_missed_budget_still_does(tmp_path, capsys):
    assert run(["demo", str(tmp_path), "--json"]) == 0
    top1 = json.loads(capsys.readouterr().out)["compare"]["quantized_top1"]
    report = tmp_path / "digits_report.html"
    text = report.read_text(encoding="utf-8")
    assert f"{top1:.2f}%" in text
    assert str(tmp_path) not in text
    models = [str(tmp_path / name) for name in ("digits.tflite", "digits_int8.tflite")]
    flags = [f"--data={tmp_path}/test.npz", "--samples=8", "--min-sqnr=90", f"--report={report}"]
    assert run(["compare", *models, *flags]) == 1
    assert "Missed --min-sqnr 90" in report.read_text(encoding="utf-8")


def test_tune_writes_a_report(tmp_path):
    (tmp_path / "float.tflite").write_bytes(hostile_model())
    np.save(tmp_path / "x.npy", X)
    flags = [f"--data={tmp_path}/x.npy", "--min-sqnr=45", "--effort=fast", f"--report={tmp_path}/a.html"]
    assert run(["tune", f"{tmp_path}/float.tflite", "-o", f"{tmp_path}/out.tflite", *flags]) == 0
    text = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert all(part in text for part in ("series chosen", "series budget", 'id="layers"'))


def test_a_failed_diagnosis_costs_neither_model_nor_report(tmp_path, made, monkeypatch):
    def fail(*_):
        raise quantkit.QuantkitError("It hung.")

    monkeypatch.setattr("quantkit.pipeline.reporting.diagnose", fail)
    paths = tmp_path / "a.html", tmp_path / "b.html"
    results = [
        quantkit.quantize(hostile_model(), X, effort="fast", report=paths[0]),
        quantkit.compare(hostile_model(), made, X, report=paths[1]),
    ]
    assert all("It hung." in result.warnings[-1] for result in results)
    assert all("It hung." in path.read_text(encoding="utf-8") for path in paths)


def test_the_report_libraries_load_only_for_a_report():
    code = "import sys, quantkit.cli.main; sys.exit(bool({'jinja2', 'leather', 'PIL'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
