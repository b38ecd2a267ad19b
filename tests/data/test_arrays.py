import tracemalloc

import numpy as np
import pytest

from quantkit.data import arrays
from quantkit.data.feed import Feed
from quantkit.errors import QuantkitError
from tests.data.feeding import entry, feed, labels, port, program, program_of, ramp, values

MODEL = program((1, 2, 3))
X = ramp(5, 2, 3)
PAIR = program_of(entry(port("b", (1, 4)), port("a", (1, 4))))


@pytest.mark.parametrize("array", [X, X[:, None], X.astype(">f8"), np.asfortranarray(X), X.astype(np.uint8)])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_any_saved_array_gives_its_rows(tmp_path, array, save):
    path = tmp_path / ("x.npy" if save is np.save else "x.npz")
    save(path, array)
    got = values(Feed(path, MODEL))
    assert got.dtype == np.float32
    np.testing.assert_array_equal(got, X)


def test_npz_binds_by_name_and_carries_labels(tmp_path):
    np.savez(tmp_path / "s.npz", a=ramp(3, 4), b=-ramp(3, 4), labels=[2, 0, 1])
    samples = list(Feed(tmp_path / "s.npz", PAIR))
    np.testing.assert_array_equal(values(samples, 1), ramp(3, 4))
    assert labels(samples) == [2, 0, 1]


@pytest.mark.parametrize("suffix", ["npy", "npz", "bin"])
def test_folder_of_arrays(tmp_path, suffix):
    for row, array in enumerate(X):
        {"npy": np.save, "npz": np.savez, "bin": lambda p, a: a.tofile(p)}[suffix](tmp_path / f"{row}.{suffix}", array)
    (tmp_path / f"._0.{suffix}").write_bytes(b"litter")
    np.save(tmp_path / "y.npy", [0, 1, 2, 1, 0])
    samples = list(feed(tmp_path, MODEL, labels=tmp_path / "y.npy"))
    np.testing.assert_array_equal(values(samples), X)
    assert labels(samples) == [0, 1, 2, 1, 0]


def test_files_that_hold_batches_give_the_same_subset_as_one_array(tmp_path):
    x = ramp(20, 2, 3)
    for number, part in enumerate(np.split(x, [9, 11])):
        np.save(tmp_path / f"{number}.npy", part)
    sharded = Feed(tmp_path, MODEL, limit=6)
    assert (sharded.available, sharded.expected) == (20, 6)
    np.testing.assert_array_equal(values(sharded), values(Feed(x, MODEL, limit=6)))


def test_one_raw_file_holds_many_samples_and_a_wrong_size_is_refused(tmp_path):
    X.tofile(tmp_path / "x.bin")
    np.testing.assert_array_equal(values(Feed(tmp_path / "x.bin", MODEL)), X)
    X.astype(np.uint8).tofile(tmp_path / "x.bin")
    with pytest.raises(QuantkitError, match=r"30 bytes.*takes 24"):
        Feed(tmp_path / "x.bin", MODEL)


def test_a_huge_npy_is_not_loaded(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (200_000, 1000))
    tracemalloc.start()
    count = sum(1 for _ in Feed(tmp_path / "x.npy", program((1, 1000)), limit=50))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 50
    assert peak < 8 << 20


def test_pickles_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}, {}]))
    with pytest.raises(QuantkitError, match="Python objects"):
        Feed(tmp_path / "x.npy", MODEL)


@pytest.mark.parametrize("limit", ["MAX_UNPACKED_BYTES", "MAX_BYTES_AT_ONCE"])
def test_size_limits(tmp_path, monkeypatch, limit):
    np.savez_compressed(tmp_path / "x.npz", X)
    monkeypatch.setattr(arrays, limit, 16)
    with pytest.raises(QuantkitError, match="the limit is"):
        Feed(tmp_path / "x.npz", MODEL)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_damaged_files_give_samples_or_a_message(tmp_path, save):
    path = tmp_path / ("x.npy" if save is np.save else "x.npz")
    save(path, X)
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(200):
        damaged = bytearray(whole[: random.integers(1, 4 * len(whole))])
        damaged[random.integers(len(damaged))] = random.integers(256)
        path.write_bytes(damaged)
        try:
            list(Feed(path, MODEL))
        except QuantkitError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.full((2, 2, 3), np.nan), r"data\[0\].*NaN"),
        (np.full((2, 2, 3), 1e300), "infinity"),
        (ramp(5, 3, 2), "channels moved"),
        (ramp(5, 7), r"shape \[7\].*takes \[1, 2, 3\]"),
        (X[:0], "no samples"),
        (iter(()), "no samples"),
        (np.full((2, 2, 3), "a"), "Give numbers"),
        (3, "Cannot take samples from int"),
        ("nowhere.npy", "do not exist"),
        ("", "do not exist"),
        ({"x": X, "y": X}, "arrays named x, y"),
        ({"x": X, "labels": [1]}, "different numbers"),
    ],
)
def test_bad_samples_are_refused(data, message):
    with pytest.raises(QuantkitError, match=message):
        list(Feed(data, MODEL))


def test_fractions_are_refused_for_an_integer_input():
    with pytest.raises(QuantkitError, match="int32 cannot"):
        Feed(X / 2, program((1, 2, 3), "int32"))


def test_mean_and_std_apply_to_arrays_along_the_channels():
    got = values(feed(X.astype(np.uint8), MODEL, mean=[1, 2, 3], std=2))
    np.testing.assert_array_equal(got, (X - [1, 2, 3]) / 2)
    np.testing.assert_array_equal(values(feed(X, MODEL, mean=[1, 2])), X - [[1], [2]])
    with pytest.raises(QuantkitError, match="one input of real numbers"):
        feed({"a": ramp(2, 4), "b": ramp(2, 4)}, PAIR, mean=1)


def test_constant_and_repeated_samples_are_warned_of():
    for data, expected in ((X, []), (X * (X > 5), ["1 of 5 samples are constant"]), (X[[1, 1]], ["are the same"])):
        samples = Feed(data, MODEL)
        list(samples)
        assert len(samples.warnings) == len(expected)
        assert all(part in warning for part, warning in zip(expected, samples.warnings, strict=True))


def test_a_single_number_in_an_npz_is_the_same_in_every_sample(tmp_path):
    np.savez(tmp_path / "s.npz", x=ramp(3, 4), rate=8000)
    model = program_of(entry(port("x", (1, 4)), port("rate", (1,), "int32")))
    assert values(Feed(tmp_path / "s.npz", model), 1).tolist() == [8000] * 3


NOISE = np.random.default_rng(0).normal(size=(6, 2, 3))


@pytest.mark.parametrize("array", [NOISE, NOISE * 1e6, np.float32(NOISE).astype(np.float64)])
@pytest.mark.parametrize("one_file", [True, False])
def test_a_raw_file_of_float64_is_refused(tmp_path, array, one_file):
    for number, part in enumerate([array] if one_file else array):
        part.tofile(tmp_path / f"{number}.bin")
    with pytest.raises(QuantkitError, match="holds float64"):
        list(Feed(tmp_path / "0.bin" if one_file else tmp_path, MODEL))


@pytest.mark.parametrize(("written", "taken"), [("float64", "float32"), ("int64", "int32")])
def test_whole_numbers_in_64_bits_are_pointed_out(tmp_path, written, taken):
    (X - 9).astype(written).tofile(tmp_path / "x.bin")
    assert f"as if they were {written}" in Feed(tmp_path / "x.bin", program((1, 2, 3), taken)).warnings[0]


@pytest.mark.parametrize(
    "array",
    [NOISE, NOISE * 1e-30, NOISE * 1e30, NOISE > 0, np.where(NOISE > 0, 0, -3e38), np.resize([1e-20, 1], X.shape)],
)
def test_a_raw_file_of_float32_is_not_mistaken(tmp_path, array):
    array.astype(np.float32).tofile(tmp_path / "x.bin")
    samples = Feed(tmp_path / "x.bin", MODEL)
    assert not samples.warnings
    np.testing.assert_array_equal(values(samples), array.astype(np.float32))


def test_arrays_saved_in_a_row_are_refused(tmp_path):
    with (tmp_path / "x.npy").open("wb") as file:
        for array in X:
            np.save(file, array[None])
    for source in (tmp_path / "x.npy", tmp_path):
        with pytest.raises(QuantkitError, match="several arrays"):
            Feed(source, MODEL)


def test_torchvisions_mean_and_std_get_a_warning_only_on_pixels():
    assert "mean=127.5, std=127.5" in feed(np.uint8(X * 8 + 99), MODEL, mean=0.5, std=0.5).warnings[0]
    assert not feed(X / 30, MODEL, mean=0.5, std=0.5).warnings
