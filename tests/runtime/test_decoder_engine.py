"""Decoders run on CompiledModel, and must give what the Interpreter gives."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import quantkit
from quantkit.formats.programs import source_program
from quantkit.formats.source import open_source
from quantkit.language.decoder import find_decoder
from quantkit.runtime.program import Sample
from quantkit.runtime.worker.decoder import DecoderEngine
from quantkit.runtime.worker.loaded import Loaded
from tests.builder import load, serialize, sqnr
from tests.language.decoders import Tiny, logits, token_ids

TEXT = token_ids(2, 14)


def assert_like_the_interpreter(content, folder):
    """On two texts in a row, so that the second shows whether the caches were emptied."""
    (folder / "model.tflite").write_bytes(content)
    graph = load(content)
    decoder = find_decoder(graph)
    program = replace(source_program(open_source(folder / "model.tflite"), graph, None), entries=decoder.entries)
    loaded = Loaded(program.message, SimpleNamespace(renew=lambda: None), str(folder))
    assert isinstance(loaded.engine, DecoderEngine)
    for tokens in TEXT:
        sample = Sample((*decoder.prefill(tokens[:8]), *decoder.steps(tokens[8:], 8)))
        _, *steps = loaded.calls(sample.message)
        found = np.stack([outputs[decoder.logits].reshape(-1) for outputs in steps])
        assert sqnr(logits(content, tokens), found) > 80
    return loaded


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "dynamic", "weight_bits": 4, "block_size": 32},
        {"scheme": "dynamic"},
        {"scheme": "weight-only"},
        {"scheme": "float16"},
    ],
)
def test_every_form_of_weights_gives_the_interpreters_logits(options, tmp_path):
    assert_like_the_interpreter(quantkit.quantize(Tiny().build(), jobs=1, **options).to_bytes(), tmp_path)


def test_a_cache_that_a_signature_hands_back_untouched_keeps_its_values(tmp_path):
    tiny = Tiny()
    decode = tiny.signature(1)
    (cache,) = (tensor for tensor in decode.inputs if tensor.name == "kv_cache_v_0")
    (written,) = (tensor for tensor in decode.outputs if tensor.name == cache.name)
    for op in decode.ops:
        op.inputs = [cache if tensor is written else tensor for tensor in op.inputs]
    decode.outputs[decode.outputs.index(written)] = cache
    decode.prune(lambda _: True)
    assert_like_the_interpreter(serialize({"prefill_8": tiny.signature(8), "decode": decode}), tmp_path)


def test_the_packed_weights_are_in_a_file_that_goes_with_the_engine(tmp_path):
    loaded = assert_like_the_interpreter(Tiny(mask="bool").build(), tmp_path)
    (packed,) = tmp_path.glob("*/packed")
    assert packed.stat().st_size > 0.5 * (tmp_path / "model.tflite").stat().st_size
    del loaded
    assert not packed.exists()


def test_with_little_room_on_the_disk_the_packed_weights_stay_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    loaded = assert_like_the_interpreter(Tiny().build(), tmp_path)
    assert loaded.has_run
    assert not list(tmp_path.glob("*/packed"))
