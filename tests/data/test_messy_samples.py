"""Samples as people keep them give the same model as their clean twins."""

import numpy as np
from PIL import Image

from quantkit.cli.main import run
from tests.builder import Net


def quantized(folder, model, data, *flags):
    (folder / "float.tflite").write_bytes(model)
    output = folder / "int8.tflite"
    assert run(["quantize", str(folder / "float.tflite"), "--data", str(folder / data), "-o", str(output), *flags]) == 0
    return output.read_bytes()


def test_a_messy_photo_folder(tmp_path, capsys):
    net = Net()
    model = net.build(net.conv(net.conv(net.input([1, 8, 8, 3]), 4, activation=1), 2))
    random = np.random.default_rng(0)
    clean, messy = tmp_path / "clean", tmp_path / "my photos"
    for folder in (clean, messy / "day 2", messy / "__MACOSX"):
        folder.mkdir(parents=True)
    turned = Image.Exif()
    turned[0x0112] = 6
    for number in range(4):
        photos = [Image.fromarray(pixels) for pixels in random.integers(0, 160 + 30 * number, (7, 12, 16, 3), np.uint8)]
        grey, palette = photos[4].convert("L"), photos[5].quantize(16)
        photos[4:] = grey.convert("RGB"), palette.convert("RGB"), grey.convert("RGB").rotate(180)
        for place, photo in enumerate(photos):
            photo.save(clean / f"{number}{place}.png")
        photos[0].save(messy / f"{number}a.BMP")
        photos[1].save(messy / "day 2" / f"{number}é.WebP", lossless=True)
        photos[2].convert("RGBA").save(messy / f"{number} copy.PNG")
        photos[3].transpose(Image.Transpose.ROTATE_90).save(messy / f"{number}turned.png", exif=turned)
        grey.save(messy / f"{number}misnamed.jpg", "PNG")
        palette.save(messy / "day 2" / f"{number}palette.png")
        Image.fromarray(np.asarray(grey.rotate(180)).astype(np.uint16) * 257).save(messy / f"{number}deep.png")
    for litter in (".DS_Store", "._0a.BMP", "Thumbs.db", "__MACOSX/1a.png", "broken.jpg"):
        (messy / litter).write_bytes(b"\xff\xd8 not a photo")

    expected = quantized(tmp_path, model, "clean", "--normalize", "imagenet")
    assert quantized(tmp_path, model, "my photos", "--normalize", "imagenet") == expected
    assert "broken.jpg" in capsys.readouterr().err
    assert quantized(tmp_path, model, "clean", "--normalize", "0..1") != expected


def test_a_messy_table(tmp_path, capsys):
    net = Net()
    model = net.build(net.dense(net.dense(net.input([1, 3]), 8, activation=1), 2))
    rows = [[f"{value:.4f}" for value in row] for row in np.random.default_rng(0).normal(size=(40, 3))]
    (tmp_path / "clean.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    lines = [f"{number % 2};" + ";".join(row).replace(".", ",") for number, row in enumerate(rows)]
    lines = ["Messung vom 3. März", "", "Klasse;x;y;z", *lines[:9], ";;;", *lines[9:], "", ""]
    (tmp_path / "Export (1).CSV").write_bytes("\r\n".join(lines).encode("utf-8-sig"))

    expected = quantized(tmp_path, model, "clean.csv")
    assert quantized(tmp_path, model, "Export (1).CSV", "--label-column", "Klasse") == expected

    (tmp_path / "unclear.csv").write_text("1,234\t2\t3\n4\t5\t6\n")
    output = tmp_path / "int8.tflite"
    assert run(["quantize", str(tmp_path / "float.tflite"), f"--data={tmp_path}/unclear.csv", "-o", str(output)]) == 2
    assert "1,234" in capsys.readouterr().err
    assert output.read_bytes() == expected
