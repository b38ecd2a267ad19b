import os

import flatbuffers
import numpy as np
import pytest
from PIL import Image, ImageOps

from quantkit.data import oddities, photos
from quantkit.data.feed import Feed
from quantkit.data.options import Samples
from quantkit.errors import QuantkitError
from tests.data.feeding import entry, feed, labels, port, program, program_of, ramp, values

MODEL = program((1, 6, 8, 3))
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 8, 3), np.uint8)
GREY = PIXELS[0, ..., 0]


def save(path, pixels=PIXELS[0], **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def raw(source, model=MODEL, **options):
    return feed(source, model, normalize="0..255", **options)


def metadata(mean, std):
    builder = flatbuffers.Builder()

    def table(fields):
        builder.StartObject(8)
        for number, value in fields.items():
            (builder.PrependUint8Slot if value == 1 else builder.PrependUOffsetTRelativeSlot)(number, value, 0)
        return builder.EndObject()

    def one(offset):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    options = table({n: builder.CreateNumpyVector(np.float32(v)) for n, v in enumerate((mean, std))})
    tensor = table({4: one(table({0: 1, 1: options}))})
    builder.Finish(table({3: one(table({2: one(tensor)}))}))
    return bytes(builder.Output())


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return np.rot90(PIXELS[0]).copy(), {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("a.PNG", PIXELS[0], {}, PIXELS[0]),
        ("a.Bmp", PIXELS[0], {}, PIXELS[0]),
        ("a.webp", PIXELS[0], {"lossless": True}, PIXELS[0]),
        ("png-inside.jpg", PIXELS[0], {"format": "PNG"}, PIXELS[0]),
        ("rgba.png", np.dstack([PIXELS[0], GREY]), {}, PIXELS[0]),
        ("palette.png", Image.fromarray(PIXELS[0]).quantize(), {"transparency": bytes(range(48))}, PIXELS[0]),
        ("grey.png", GREY, {}, np.dstack([GREY] * 3)),
        ("deep.png", GREY.astype(np.uint16) * 257, {}, np.dstack([GREY] * 3)),
        ("turned.png", *turned(), PIXELS[0]),
        ("bad-exif.png", PIXELS[0], {"exif": b"Exif\0\0nonsense"}, PIXELS[0]),
    ],
)
def test_lossless_forms(tmp_path, name, image, options, expected):
    save(tmp_path / name, image, **options)
    np.testing.assert_array_equal(values(raw(tmp_path))[0], expected)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg(tmp_path, mode):
    pixels, options = turned()
    save(tmp_path / "a.JPEG", Image.fromarray(pixels).convert(mode), quality=100, subsampling=0, **options)
    np.testing.assert_allclose(values(raw(tmp_path))[0], PIXELS[0], atol=5)


@pytest.mark.parametrize("limit", [None, 5])
def test_a_messy_folder_gives_the_samples_of_its_clean_twin(tmp_path, limit):
    messy = tmp_path / "messy"
    for number, pixels in enumerate(PIXELS):
        save(tmp_path / "clean" / f"{number:02}.png", pixels)
        save(messy / f"day{number // 5}" / f"{number:02}.{'PNG' if number % 2 else 'bmp'}", pixels)
    for name in (".DS_Store", "day0/._00.png", "Thumbs.db", "notes.txt", "day0/0-empty.jpg"):
        (messy / name).touch()
    save(messy / "__MACOSX/a.png")
    save(messy / ".thumbnails/a.png")
    cut = save(messy / "day1/cut.jpg", np.tile(PIXELS[0], (9, 9, 1)))
    cut.write_bytes(cut.read_bytes()[:1500])
    (messy / "day2/loop").symlink_to(messy)
    os.mkfifo(messy / "pipe.png")
    clean, untidy = (Feed(Samples(tmp_path / n, normalize="0..1"), MODEL, limit=limit) for n in ("clean", "messy"))
    np.testing.assert_array_equal(values(untidy), values(clean))
    assert not clean.warnings
    (warning,) = untidy.warnings
    assert all(name in warning for name in ("3 file(s)", "day1/cut.jpg", "day0/0-empty.jpg", "pipe.png"))


def test_too_many_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(photos, "MAX_PIXELS", 47)
    with pytest.raises(QuantkitError, match=r"a\.png.*million pixels"):
        list(raw(save(tmp_path / "a.png")))


def test_folders_that_are_empty_or_mixed(tmp_path):
    with pytest.raises(QuantkitError, match="holds no samples"):
        raw(tmp_path)
    save(tmp_path / "a.png")
    np.save(tmp_path / "a.npy", PIXELS[0])
    with pytest.raises(QuantkitError, match="mixes"):
        raw(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_of_paths(tmp_path, encoding):
    paths = [save(tmp_path / "my photos" / f"é {number}.png", PIXELS[number]) for number in range(3)]
    text = f'# best\r\n"my photos/é 2.png" \r\n\r\nmy photos\\é 0.png\r\ngone.png\r\n{paths[1]}'
    (tmp_path / "list.txt").write_bytes(text.encode(encoding))
    samples = raw(tmp_path / "list.txt")
    np.testing.assert_array_equal(values(samples), PIXELS[[2, 0, 1]])
    assert "gone.png" in samples.warnings[0]
    np.testing.assert_array_equal(values(raw(paths)), PIXELS[:3])


def test_layouts(tmp_path):
    path = save(tmp_path / "a.png")
    np.testing.assert_array_equal(values(raw(path, program((1, 3, 6, 8))))[0], PIXELS[0].transpose(2, 0, 1))
    np.testing.assert_array_equal(values(raw(path, program((-1, -1, -1, 3))))[0], PIXELS[0])
    np.testing.assert_array_equal(values(raw(path, bgr=True))[0], PIXELS[0, ..., ::-1])
    grey = np.asarray(Image.open(path).convert("L"))
    for shape in ((1, 6, 8, 1), (1, 1, 6, 8), (1, 6, 8), (-1, 6, 8, 1)):
        np.testing.assert_array_equal(values(raw(path, program(shape))).squeeze(), grey)
    with pytest.raises(QuantkitError, match="not the shape of a photo"):
        raw(path, program((1, 144)))


def test_resizing(tmp_path):
    path = save(tmp_path / "a.png")
    stretched = Image.open(path).resize((4, 5), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(values(raw(path, program((1, 5, 4, 3))))[0], stretched)
    np.testing.assert_array_equal(values(raw(path, program((1, 6, 6, 3)), resize="crop"))[0], PIXELS[0, :, 1:7])
    boxed = values(raw(path, program((1, 8, 8, 3)), resize="letterbox"))[0]
    np.testing.assert_array_equal(boxed, np.pad(PIXELS[0], ((1, 1), (0, 0), (0, 0))))


def test_normalization(tmp_path):
    path, pixels = save(tmp_path / "a.png"), PIXELS[:1].astype(np.float32)
    mean, std = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])
    for options, expected in (
        ({"mean": mean, "std": std}, (pixels - mean) / std),
        ({"normalize": "imagenet"}, (pixels - mean) / std),
        ({"normalize": "imagenet", "bgr": True}, ((pixels - mean) / std)[..., ::-1]),
        ({"normalize": "caffe"}, pixels[..., ::-1] - np.float32([103.939, 116.779, 123.68])),
        ({"std": 255}, pixels / 255),
    ):
        np.testing.assert_array_equal(values(feed(path, MODEL, **options)), expected)
    with pytest.raises(QuantkitError, match="3 channel"):
        feed(path, MODEL, mean=(1, 2))


def test_normalization_is_never_guessed(tmp_path):
    path = save(tmp_path / "a.png")
    for damaged in (b"", b"\1", metadata([1], [2])[:30], metadata([1], [0])):
        with pytest.raises(QuantkitError, match='normalize="imagenet"'):
            Feed(path, program((1, 6, 8, 3), metadata=damaged))
    np.testing.assert_array_equal(values(Feed(path, program((1, 6, 8, 3), "uint8"))), PIXELS[:1])


def test_the_models_own_normalization_yields_to_the_users(tmp_path):
    path, model = save(tmp_path / "a.png"), program((1, 6, 8, 3), metadata=metadata([1, 2, 3], [4]))
    np.testing.assert_array_equal(values(Feed(path, model)), (PIXELS[:1] - np.float32([1, 2, 3])) / 4)
    np.testing.assert_array_equal(values(raw(path, model)), PIXELS[:1])


@pytest.mark.parametrize("options", [{"std": 0}, {"mean": "a"}, {"resize": "fit"}, {"normalize": "0..1", "std": 2}])
def test_bad_options(options):
    with pytest.raises(QuantkitError, match=next(iter(options))):
        Samples("photos", **options)


def test_photos_beside_arrays_take_the_normalization_and_the_labels(tmp_path):
    for number in range(3):
        save(tmp_path / f"{number}.png", PIXELS[number])
    model = program_of(entry(port("extra", (1, 4)), port("photo", (1, 6, 8, 3))))
    by_name = {"0.png": 2, "1.png": 0, "2.png": 1}
    samples = list(feed({"extra": ramp(3, 4), "photo": tmp_path}, model, std=2, labels=by_name))
    np.testing.assert_array_equal(values(samples, 0), ramp(3, 4))
    np.testing.assert_array_equal(values(samples, 1), PIXELS[:3] / 2)
    assert labels(samples) == [2, 0, 1]


def test_a_letterbox_pads_before_the_normalization(tmp_path):
    path = save(tmp_path / "a.png")
    boxed = values(feed(path, program((1, 8, 8, 3)), resize="letterbox", pad_value=114, std=2))[0]
    np.testing.assert_array_equal(boxed, np.pad(PIXELS[0], ((1, 1), (0, 0), (0, 0)), constant_values=114) / 2)
    assert 'resize="letterbox"' in raw(path, pad_value=114).warnings[0]


@pytest.mark.parametrize(("resize", "reference"), [("crop", ImageOps.fit), ("letterbox", ImageOps.pad)])
def test_crops_and_letterboxes_are_pillows(tmp_path, resize, reference):
    rng = np.random.default_rng(0)
    for height, width, rows, columns in rng.integers(9, 60, (25, 4)).tolist():
        path = save(tmp_path / "a.png", rng.integers(0, 256, (height, width, 3), np.uint8))
        expected = reference(Image.open(path), (columns, rows), Image.Resampling.BILINEAR)
        np.testing.assert_array_equal(values(raw(path, program((1, rows, columns, 3)), resize=resize))[0], expected)


def test_without_antialiasing_a_third_of_the_size_takes_every_third_pixel(tmp_path):
    path = save(tmp_path / "a.png", PIXELS[0, :, :6])
    np.testing.assert_array_equal(values(raw(path, program((1, 2, 2, 3)), antialias=False))[0], PIXELS[0, 1::3, 1:6:3])


@pytest.mark.parametrize("size", [(5, 3), (13, 17)])
def test_without_antialiasing_photos_are_tensorflows(tmp_path, size):
    tf = pytest.importorskip("tensorflow")
    resized = values(raw(save(tmp_path / "a.png"), program((1, *size, 3)), antialias=False))
    np.testing.assert_allclose(resized, tf.image.resize(PIXELS[:1], size), atol=0.501)


def test_torchvisions_mean_and_std_get_a_warning_with_the_right_flags(tmp_path):
    path = save(tmp_path / "a.png")
    (warning,) = feed(path, MODEL, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)).warnings
    assert "mean=(123.675,116.28,103.53), std=(58.395,57.12,57.375)" in warning
    assert not feed(path, MODEL, mean=0, std=1).warnings


@pytest.mark.filterwarnings("error")
def test_a_huge_photo_gets_our_warning_and_not_pillows(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 40)
    monkeypatch.setattr(oddities, "HUGE_PIXELS", 40)
    samples = raw(save(tmp_path / "a.png"))
    np.testing.assert_array_equal(values(samples), PIXELS[:1])
    assert all(text in samples.warnings[0] for text in ("million pixels", "a.png"))
