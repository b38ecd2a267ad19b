"""A report holds none of the user's samples unless asked."""

import numpy as np
import pytest
from PIL import Image

import quantkit
from quantkit.cli.main import run
from tests.builder import Net, quantized


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Every file, and one line of the list, has a private name, and each odd one gets a warning."""
    folder = tmp_path_factory.mktemp("samples")
    pixels = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
    pixels[0] = 7
    names = [f"private{number}.png" for number in range(12)]
    for name, photo in zip(names, pixels, strict=True):
        Image.fromarray(photo).save(folder / name)
    (folder / "private_broken.png").write_bytes(b"no photo")
    (folder / "list.txt").write_text("\n".join([*names, "private_broken.png", "private.wav", "a private remark"]))
    (folder / "labels.csv").write_text("".join(f"{name},1\n" for name in names[1:]))
    net = Net()
    model = net.build(net.dense(net("RESHAPE", net.input([1, 8, 8, 3]), [1, 192], shape=[1, 192]), 3))
    (folder / "float.tflite").write_bytes(model)
    (folder / "int8.tflite").write_bytes(quantized(model, np.float32(pixels / 255)))
    return folder


@pytest.mark.parametrize(
    "command",
    [
        "compare float.tflite int8.tflite",
        "quantize float.tflite -o out.tflite --effort fast",
        "tune float.tflite -o out.tflite --effort fast --min-sqnr 10",
    ],
)
def test_samples_come_only_with_the_flag(folder, monkeypatch, capsys, command):
    monkeypatch.chdir(folder)
    arguments = f"{command} --data list.txt --labels labels.csv --normalize 0..1 --jobs 1".split()
    assert run([*arguments, "--report-samples"]) == 2
    assert "--report FILE.html" in capsys.readouterr().err

    assert run([*arguments, "--report=a.html", "--explorer=a.json"]) == 0
    assert "private_broken.png" in capsys.readouterr().err
    page = (folder / "a.html").read_text(encoding="utf-8")
    assert "private" not in page + (folder / "a.json").read_text()
    assert "data:image" not in page
    assert "--report-samples" in page
    assert "1 file(s) could not be read" in page

    assert run([*arguments, "--report=a.html", "--report-samples"]) == 0
    page = (folder / "a.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("data:image", '<div class="name">private', "private_broken.png"))


def test_a_notebook_cell_names_no_sample(folder):
    data = quantkit.Samples(folder / "list.txt", labels=folder / "labels.csv", normalize="0..1")
    found = quantkit.compare(folder / "float.tflite", folder / "int8.tflite", data, jobs=1)
    assert sum("private" in warning for warning in found.warnings) == 5
    assert "samples are constant" in found._repr_html_()
    assert "private" not in found._repr_html_()


def test_a_report_names_no_table_or_column(tmp_path):
    rows = "".join(f"private,{number},{number % 3}\n" for number in range(9))
    (tmp_path / "private.csv").write_text(f"private name,a,b\n{rows}Total,36,9\n")
    net = Net()
    model = net.build(net.dense(net.input([1, 4, 2]), 3))
    found = quantkit.compare(model, model, tmp_path / "private.csv", report=tmp_path / "a.html", jobs=1)
    assert sum("private" in warning for warning in found.warnings) == 3
    assert "private" not in (tmp_path / "a.html").read_text(encoding="utf-8")
