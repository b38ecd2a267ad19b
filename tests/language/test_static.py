"""Fixed scales in a decoder: static activations, integer caches and the NPUs' profiles."""

from collections import defaultdict
from functools import cache

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.cli.main import run
from quantkit.graph.build import new_op
from quantkit.graph.model import Tensor
from quantkit.ops.versions import stamp_versions
from quantkit.pipeline import delivery
from tests.builder import Net, load, normal
from tests.language.exports import Export, files_in, kl_of, text_of

TEXT = text_of(16, 40)
PLAIN = Export()
SPLIT = Export(embedder="separate", split=True)


@cache
def quantized(export, **options):
    return quantkit.quantize(export.task(), TEXT, jobs=1, **options)


def ports_of(result):
    """By name, each type, scale and zero point that such a port has in any signature of any file."""
    found = defaultdict(set)
    for signature in (one for content in files_in(result.to_bytes()) for one in load(content).signatures):
        graph = signature.subgraph
        for places, tensors in ((signature.inputs, graph.inputs), (signature.outputs, graph.outputs)):
            for name, place in places.items():
                found[name.replace("slice", "cache")].add(tensors[place].affine or tensors[place].dtype)
    return found


def types_of(result):
    ports = ports_of(result)
    assert all(len(forms) == 1 for forms in ports.values())
    return {name: getattr(form, "dtype", form) for name, (form,) in ports.items()}


def decoder_ops(result):
    return [op for graph in load(files_in(result.to_bytes())[0]).entry_subgraphs() for op in graph.ops]


@pytest.mark.parametrize(
    ("options", "most"), [({}, 0.002), ({"cache": "int8"}, 0.004), ({"weight_bits": 4}, 0.08)], ids=str
)
def test_for_qualcomm_no_op_of_the_decoder_is_float_and_every_buffer_has_one_scale(options, most):
    result = quantized(SPLIT, target="qualcomm-npu", **options)
    assert result.recipe.scheme == "int16" and "int16" in result.notes[0]
    assert any("qualcomm-npu was NOT RUN" in warning for warning in result.warnings)
    assert not any(op.output.is_float for op in decoder_ops(result)) and not result.deployment.unaccelerated
    norms = [op for op in decoder_ops(result) if op.kind == "STABLEHLO_COMPOSITE"]
    assert len(norms) == 8 and {tensor.dtype for op in norms for tensor in op.operands} == {"int16"}
    types = types_of(result)
    assert [types[name] for name in ("embeddings", "mask_global", "pos_emb_cos", "logits")] == [
        "float32",
        *["int16"] * 3,
    ]
    assert types["kv_cache_k_0"] == types["kv_cache_v_1"] == options.get("cache", "int16")
    assert {op.weight_bits for op in result.ops if op.name == "down0"} == {options.get("weight_bits", 8)}
    assert kl_of(SPLIT, result.to_bytes()) < most


def test_for_mediatek_the_norms_are_float_composites():
    result = quantized(SPLIT, target="mediatek-npu")
    ops = decoder_ops(result)
    assert [op.output.dtype for op in ops if op.kind == "STABLEHLO_COMPOSITE"] == ["float32"] * 8
    assert {op.output.dtype for op in ops if op.kind in ("SOFTMAX", "BATCH_MATMUL")} == {"int16"}
    assert not result.deployment.unaccelerated and kl_of(SPLIT, result.to_bytes()) < 0.002


@pytest.mark.parametrize(("scheme", "softmax"), [("int16", "float32"), ("mixed", "int16")])
@pytest.mark.parametrize("export", [PLAIN, Export(gpu=True, lengths=(24, 40))], ids=["plain", "gpu"])
@pytest.mark.slow
def test_on_a_cpu_masks_and_logits_keep_their_types(export, scheme, softmax):
    result = quantized(export, scheme=scheme)
    types = types_of(result)
    assert (types["mask"], types["logits"]) == ("bool" if export.gpu else "float32", "float32")
    assert {op.output.dtype for op in decoder_ops(result) if op.kind == "SOFTMAX"} == {softmax}
    assert not any("never ran" in op.reason for op in result.ops)
    assert kl_of(export, result.to_bytes()) < (0.02 if scheme == "mixed" else 0.002)


def test_float16_logits_are_no_breach_of_the_mixed_scheme():
    export = Export(half=True, logits_type="float16")
    result = quantized(export, scheme="mixed", effort="fast")
    assert (types_of(result)["logits"], types_of(result)["kv_cache_k_0"]) == ("float16", "int16")
    assert kl_of(export, result.to_bytes()) < 0.02


def test_late_positions_are_calibrated_though_the_windows_are_short():
    """The slowest channels of the keys turn by a whole radian only after hundreds of tokens."""
    export = Export(lengths=(400,))
    result = quantkit.quantize(export.task(), text_of(8, 16), scheme="int16", jobs=1)
    assert result.comparison.long_tokens == 400 and result.comparison.long_kl < 0.003


@pytest.mark.parametrize(
    "export", [PLAIN, SPLIT, Export(gpu=True), Export(half=True), Export(sandwich=True)], ids=range(5)
)
@pytest.mark.slow
def test_an_int8_cache_under_dynamic_is_equalized_and_nothing_else_gets_a_scale(export):
    result = quantized(export, scheme="dynamic", cache="int8")
    types = types_of(result)
    assert {name for name, dtype in types.items() if dtype == "int8"} == {name for name in types if "kv_" in name}
    assert {form.zero_point for forms in ports_of(result).values() for form in forms if form not in types.values()} == {
        0
    }
    assert not any("equalization" in part.what for step in result.steps for part in step.skipped)
    assert (result.cache.size_bytes, result.cache.float_bytes) == (4 * 40 * 32, 4 * 40 * 32 * (2 if export.half else 4))
    as_it_is = quantized(export, scheme="dynamic", cache="int8", effort="fast")
    assert kl_of(export, result.to_bytes()) < 0.1 * kl_of(export, as_it_is.to_bytes())


def test_a_ring_buffer_takes_an_integer_cache(tmp_path):
    export = Export(ring=24)
    result = quantkit.quantize(export.litertlm(tmp_path), TEXT, scheme="dynamic", cache="int16", jobs=1)
    assert {types_of(result)[f"kv_cache_k_{block}"] for block in "01"} == {"int16"}
    assert kl_of(export, result.to_bytes()) < 0.003


def test_the_summary_gives_the_caches_bytes_and_their_effect_on_speed(tmp_path, capsys):
    (tmp_path / "model.task").write_bytes(SPLIT.task())
    np.save(tmp_path / "ids.npy", TEXT)
    files = [str(tmp_path / "model.task"), "--data", str(tmp_path / "ids.npy"), "-o", str(tmp_path / "out.task")]
    assert run(
        ["quantize", *files, "--target", "qualcomm-npu", "--cache", "int8", "--effort", "fast", "--jobs", "1"]
    ) in (0, 1)
    summary = capsys.readouterr().out
    assert "Caches: 5.1 KB in int8 for 40 tokens, from 20.5 KB. Decoding is " in summary
    assert "kv_cache_k_0" not in summary


def dense():
    net = Net()
    return net.build(net.dense(net.input([1, 8]), 64))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantkit.quantize(dense(), normal(8, 8), cache="int8"), "is for a language model"),
        (
            lambda: quantkit.quantize(PLAIN.models()["PREFILL_DECODE"], TEXT, scheme="int16", io="int16"),
            "Leave out `io=",
        ),
        (lambda: quantkit.quantize(PLAIN.task(MTP_DRAFTER=dense()), TEXT, scheme="int16"), "drafter.*must stay float"),
        (
            lambda: quantized(Export(state="delta", lengths=(20,)), scheme="mixed", effort="fast", samples=1),
            r'gated_delta_update.*\nTry `scheme="int16"`\.$',
        ),
        (lambda: quantkit.calibrate(PLAIN.task(), TEXT), "calibrated after it is rotated"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(call, message):
    with pytest.raises(QuantkitError, match=message):
        call()


def test_damage_that_shows_only_late_in_the_caches_is_damage(monkeypatch):
    def late_positions_broken(model, *_):
        """The first channel's angle is the position. Past 20, it is added to its own cosine."""
        for graph in model.subgraphs:
            for op in [op for op in graph.ops if op.kind == "COS"]:
                angles, broken = op.input(0), op.output
                limit = Tensor(f"{op.key}/limit", "limit", "float32", (), data=np.float32([20]).reshape(()))
                cosines, past, excess = (broken.derive(name) for name in ("cosines", "past", "excess"))
                op.outputs = [cosines]
                place = graph.ops.index(op) + 1
                graph.ops[place:place] = [
                    new_op(f"{op.key}/past", "SUB", [angles, limit], [past]),
                    new_op(f"{op.key}/excess", "RELU", [past], [excess]),
                    new_op(f"{op.key}/broken", "ADD", [cosines, excess], [broken]),
                ]
        stamp_versions(model)
        return []

    monkeypatch.setattr(delivery, "finish_for_target", late_positions_broken)
    result = quantkit.quantize(Export(lengths=(100,), sandwich=True).task(), text_of(8, 16), scheme="dynamic", jobs=1)
    assert result.comparison.kl < 0.05 < 0.5 < result.comparison.long_kl
    assert result.damaged and "After 100 tokens" in result.warnings[0]
