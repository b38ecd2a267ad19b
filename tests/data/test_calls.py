"""Samples that call several signatures."""

import numpy as np
import pytest

import quantkit
from quantkit.data import store
from quantkit.data.feed import Feed
from quantkit.data.records import Calls
from quantkit.errors import QuantkitError
from tests.builder import Net, interpreter, normal, serialize, sqnr
from tests.data.feeding import entry, port, program_of, ramp

DECODER = program_of(
    entry(port("prompt", (1, 4)), port("cache", (1, 3)), signature="prefill", gives=((0, "c"),), takes=((1, "c"),)),
    entry(port("cache", (1, 3)), port("token", (1, 1)), signature="decode", gives=((0, "c"),), takes=((0, "c"),)),
)


@pytest.mark.parametrize(
    "data",
    [
        [Calls([("prefill", ramp(4)), ("decode", {"token": [7]}), ("decode", [[8]])], label=2)],
        {"decode": [Calls([("prefill", {"prompt": ramp(4)}), [7], [8]], label=2)]},
        [("decode", Calls([("prefill", ramp(4)), [7], [8]], label=2))],
    ],
    ids=["pairs", "by signature", "a pair around the calls"],
)
def test_each_call_goes_to_its_signature(data):
    (sample,) = Feed(data, DECODER)
    assert [call.entry for call in sample.calls] == [0, 1, 1]
    assert [call.inputs[1].item() for call in sample.calls[1:]] == [7, 8]
    assert (sample.label.tolist(), sample.in_stream) == ([2], False)


@pytest.mark.parametrize(("call", "message"), [(("encode", ramp(4)), "signature encode"), (ramp(4), "Say which")])
def test_a_call_must_name_a_signature_of_the_model(call, message):
    with pytest.raises(QuantkitError, match=message):
        list(Feed([Calls([call])], DECODER))


@pytest.mark.parametrize("memory", [0, 1 << 20])
def test_a_kept_sample_counts_for_every_signature_that_it_calls(tmp_path, monkeypatch, memory):
    monkeypatch.setattr(store, "_MEMORY_BYTES", memory)
    kept = store.Store(4, 0, lambda: tmp_path / "spilled")
    list(kept.passing(Feed([Calls([("prefill", ramp(4)), ("decode", [7])])], DECODER)))
    for number in (0, 1):
        (sample,) = kept.subset().of_entry(number)
        assert [call.entry for call in sample.calls] == [0, 1]
        np.testing.assert_array_equal(sample.calls[0].inputs[0], ramp(1, 4))


def prefill_and_decode():
    """The prefill fills the cache with large values, which a decode that starts from zeros would never see."""
    graphs = {}
    for seed, (signature, width, gain) in enumerate((("prefill", 16, 20.0), ("decode", 4, 1.0))):
        net = Net(signature, seed)
        x, cache = net.input([1, width], "x"), net.input([1, 8], "cache")
        updated = net("ADD", net("MUL", cache, 0.9), net("MUL", net.dense(x, 8), gain), name="updated")
        graphs[signature] = net.graph(updated, net.dense(updated, 6, name="logits"))
    return serialize(graphs)


def last_logits(content, calls):
    runtime, outputs = interpreter(content), {"updated": np.zeros((1, 8), np.float32)}
    for signature, x in calls:
        outputs = runtime.get_signature_runner(signature)(x=x, cache=outputs["updated"])
    return outputs["logits"]


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_a_decode_is_calibrated_on_the_state_that_its_prefill_left(effort):
    model = prefill_and_decode()
    dialogues = [
        [("prefill", normal(1, 16, seed=n)), *(("decode", x) for x in normal(2, 1, 4, seed=100 + n))] for n in range(48)
    ]
    result = quantkit.quantize(model, list(map(Calls, dialogues[:40])), feedback={"updated": "cache"}, effort=effort)
    expected, actual = (
        np.stack([last_logits(m, calls) for calls in dialogues[40:]]) for m in (model, result.to_bytes())
    )
    assert sqnr(expected, actual) > 25
    assert not any("no samples" in warning for warning in result.warnings)
