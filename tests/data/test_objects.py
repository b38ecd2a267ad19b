import itertools

import numpy as np
import pytest

from quantkit.data.feed import Feed
from quantkit.data.options import Samples
from quantkit.data.records import Calls
from quantkit.errors import QuantkitError
from tests.data.feeding import entry, feed, labels, port, program, program_of, ramp, values

MODEL = program((1, 4))
X, Y = ramp(10, 4), np.arange(10) % 3
PAIR = program_of(entry(port("b", (1, 4)), port("a", (1, 4)), signature="serve"))
TWO = program_of(entry(port("x", (1, 4)), signature="encode"), entry(port("z", (1, 2)), signature="decode"))
STREAMING = program((1, 4), state="variables")


class Loader:
    """The attributes by which a PyTorch DataLoader is known."""

    batch_sampler = object()

    def __init__(self, size, x=X, y=Y):
        self.batches = [[x[start : start + size], y[start : start + size]] for start in range(0, len(x), size)]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


class MapDataset:
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row], int(Y[row])


def refilled_buffer():
    buffer = np.empty((1, 4), np.float32)
    for row in X:
        buffer[:] = row
        yield [buffer]


@pytest.mark.parametrize(
    "data",
    [
        X,
        list(X),
        X.tolist(),
        {"x": X},
        {"x": list(X)},
        refilled_buffer,
        lambda: ({"x": row[None]} for row in X),
        lambda: (("serving_default", {"x": row[None]}) for row in X),
        lambda: ([X[:7]], [X[7:]]),
    ],
)
def test_forms_without_labels(data):
    np.testing.assert_array_equal(values(list(Feed(data, MODEL))), X)


@pytest.mark.parametrize("model", [MODEL, program((-1, 4)), program((1, 4), state="tensors")])
@pytest.mark.parametrize(
    "data",
    [
        (X, Y),
        {"x": X, "labels": Y},
        Samples(X, labels=Y),
        Samples(lambda: iter(X), labels=list(Y)),
        Samples(X, labels=np.eye(3)[Y]),
        Samples(X, labels=np.array(["a", "b", "c"])[Y], class_names=["a", "b", "c"]),
        lambda: zip(X, Y, strict=True),
        lambda: (({"x": x}, y) for x, y in zip(X, Y, strict=True)),
        MapDataset(),
        Loader(1),
        Loader(3),
        Loader(3, y=np.eye(3)[Y]),
    ],
)
def test_forms_with_labels(data, model):
    samples = list(Feed(data, model))
    assert len(samples) == len(X)
    np.testing.assert_array_equal(values(samples), X)
    assert labels(samples) == Y.tolist()


def test_a_tf_dataset():
    tf = pytest.importorskip("tensorflow")
    dataset = tf.data.Dataset.from_tensor_slices((X, Y))
    for data in (dataset, dataset.batch(4), dataset.filter(lambda x, y: True).batch(3), dataset.repeat()):
        samples = list(Feed(data, program((-1, 4)), default_limit=10))
        np.testing.assert_array_equal(values(samples), X)
        assert labels(samples) == Y.tolist()
    with pytest.raises(QuantkitError, match="for ever"):
        Feed(dataset.repeat(), MODEL)


def test_a_pytorch_loader():
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(torch.tensor(X, requires_grad=True), torch.tensor(Y))
    for data in (dataset, *(torch.utils.data.DataLoader(dataset, size) for size in (None, 1, 4))):
        samples = list(Feed(data, program((-1, 4))))
        np.testing.assert_array_equal(values(samples), X)
        assert labels(samples) == Y.tolist()


def test_real_labels_and_masks_survive():
    assert labels(feed(X, MODEL, labels=Y / 4)) == (Y / 4).tolist()
    masks = ramp(10, 4, 3) % 5 == 0
    assert labels(feed(X, MODEL, labels=masks)) == masks.ravel().tolist()


def test_the_classes_of_a_batch_are_not_a_one_hot_row():
    assert labels(Feed([(X[:3], np.array([0, 1, 0]))], program((-1, 4)))) == [0, 1, 0]


def test_the_wrong_number_of_labels_is_refused():
    for source in (X, iter(X)):
        with pytest.raises(QuantkitError, match="9 labels"):
            list(feed(source, MODEL, labels=Y[:9]))


def test_lists_bind_only_when_their_order_is_clear():
    with pytest.raises(QuantkitError, match="more than one order"):
        Feed([[X[0], X[1]]], PAIR)
    unlike = program_of(entry(port("b", (1, 4)), port("a", (1, 2)), signature="serve"))
    for item in ([X[1], X[0, :2]], [X[0, :2], X[1]], ((X[0, :2], X[1]), 2)):
        np.testing.assert_array_equal(values(Feed([item], unlike)), X[1:2])


@pytest.mark.parametrize(
    "data",
    [
        {"encode": X[:2], "decode": Samples(X[:1, :2])},
        [("encode", {"x": X[0]}), ("encode", {"x": X[1]}), ("decode", {"z": X[0, :2]})],
        [{"x": X[0]}, {"x": X[1]}, {"z": X[0, :2]}],
    ],
)
def test_each_signature_gets_its_samples(data):
    assert [sample.entry for sample in Feed(data, TWO)] == [0, 0, 1]


def test_samples_for_no_signature_are_refused():
    with pytest.raises(QuantkitError, match="encode, decode"):
        Feed(X, TWO)


def test_inner_options_win_over_outer_ones():
    samples = list(feed({"encode": X, "decode": Samples(X[:, :2], std=2)}, TWO, mean=1))
    np.testing.assert_array_equal(values(samples[:10]), X - 1)
    np.testing.assert_array_equal(values(samples[10:]), X[:, :2] / 2)


@pytest.mark.parametrize(
    "data", [ramp(100, 4), Loader(1, ramp(100, 4), Y.repeat(10)), Loader(9, ramp(100, 4), Y.repeat(10))]
)
def test_a_subset_is_even_and_seeded(data):
    def rows(**options):
        return (values(Feed(data, MODEL, **options))[:, 0] // 4).tolist()

    assert [row // 10 for row in rows(limit=10)] == list(range(10))
    assert rows(limit=10) == rows(default_limit=10) != rows(limit=10, seed=1)
    assert len(rows(limit=0, default_limit=10)) == 100
    assert Feed(data, MODEL, limit=10).expected == 10


def test_an_iterator_gives_its_first_samples():
    samples = Feed(itertools.cycle([X[:4], X[4:]]), MODEL, limit=7)
    np.testing.assert_array_equal(values(samples), X[:7])
    assert (samples.available, samples.used) == (None, 7)


def test_a_stream_is_never_thinned():
    samples = Feed(X, STREAMING, default_limit=3)
    assert samples.expected == 10
    assert [(s.in_stream, s.continues) for s in samples] == [(True, False)] + [(True, True)] * 9
    np.testing.assert_array_equal(values(Feed(X, STREAMING, limit=3)), X[:3])


def test_state_overrides():
    assert not any(sample.in_stream for sample in Feed(X, STREAMING, state="reset"))
    lstm = program((1, 4), state="tensors")
    assert not any(sample.in_stream for sample in Feed(X, lstm))
    assert all(sample.in_stream for sample in Feed(X, lstm, state="carry"))


def test_sequences_are_separate_samples_and_may_be_thinned():
    sequences, classes = ramp(10, 5, 4), np.arange(10) % 3
    wrapped = [Calls(calls, label) for calls, label in zip(sequences, classes, strict=True)]
    for data in ({"x": sequences, "labels": classes}, wrapped, Loader(4, sequences, classes)):
        samples = list(Feed(data, STREAMING, default_limit=3))
        assert [(len(s.calls), s.in_stream) for s in samples] == [(5, False)] * 3
        assert labels(samples) == [int(s.calls[0].inputs[0][0, 0]) // 20 % 3 for s in samples]
    assert not any(sample.in_stream for sample in Feed([Calls([row]) for row in X], STREAMING))


def test_an_input_that_is_fed_back_starts_at_zero():
    model = program_of(entry(port("state", (1, 3)), port("x", (1, 4)), gives=((0, "s"),), takes=((0, "s"),)))
    samples = list(Feed(X, model))
    np.testing.assert_array_equal(values(samples, 1), X)
    assert not values(samples).any()


@pytest.mark.parametrize("data", [(X, Y), Loader(4), Loader(3)])
def test_single_samples_fill_a_fixed_batch(data):
    source = Feed(data, program((4, 4)))
    samples = list(source)
    assert [sample.calls[0].inputs[0].shape for sample in samples] == [(4, 4)] * 2
    np.testing.assert_array_equal(values(samples), X[:8])
    assert labels(samples) == Y[:8].tolist()
    assert "last 2" in source.warnings[0]


def test_samples_may_differ_in_length():
    for data in ([X[0], X[1, :2]], {"x": [X[0], X[1, :2]]}):
        assert [s.calls[0].inputs[0].shape for s in Feed(data, program((1, -1)))] == [(1, 4), (1, 2)]
