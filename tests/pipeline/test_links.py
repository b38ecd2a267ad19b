"""Signatures, and models of a bundle, that feed each other."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import quantkit
from quantkit import Calls, QuantkitError, Samples
from quantkit.data.feed import Feed
from quantkit.formats.programs import export_program
from quantkit.runtime.runner import Runner
from tests.builder import Net, float_ops, load, normal, run, serialize, sqnr
from tests.language.bundles import task, task_members

DATA, UNSEEN = normal(64, 8), 0.8 * normal(16, 8, seed=2)


def graphs(given="code", taken="code", has_style=False):
    first, second = Net("embed", 1), Net("score", 2)
    code = first.dense(first.input([1, 8], "x"), 16, name=given)
    hidden = second.dense(second.input([1, 16], taken), 16)
    if has_style:
        hidden = second("ADD", hidden, second.input([1, 16], "style"))
    return {"embed": first.graph(code), "score": second.graph(second.dense(hidden, 4, name="y"))}


def chained(content, rows, given="code", taken="code"):
    """The first signature's stored output goes to the second as it is."""
    embed, score = map(Interpreter(model_content=content).get_signature_runner, ("embed", "score"))
    (scale, zero), (out_scale, out_zero) = (
        embed.get_input_details()["x"]["quantization"],
        score.get_output_details()["y"]["quantization"],
    )
    rows = np.clip(np.rint(rows / scale) + zero, -128, 127).astype(np.int8) if scale else rows
    scores = np.float32([score(**{taken: embed(x=row[None])[given]})["y"] for row in rows])
    return (scores - out_zero) * out_scale if out_scale else scores


@pytest.mark.parametrize(
    ("given", "taken", "feedback"),
    [("code", "code", None), ("out", "z", {"out": "z"}), ("x2", "x", {"embed/x2": "score/x"})],
)
def test_samples_for_the_first_signature_go_on_through_the_second(given, taken, feedback):
    model = serialize(graphs(given, taken))
    result = quantkit.quantize(model, DATA, io="int8", feedback=feedback, jobs=1)
    (output,) = (port for port in result.outputs if port.signature == "embed")
    (input_,) = (port for port in result.inputs if port.signature == "score")
    assert (output.scale, output.zero_point) == (input_.scale, input_.zero_point)
    assert not float_ops(result.to_bytes()) and not result.warnings
    assert sqnr(*(chained(content, UNSEEN, given, taken) for content in (model, result.to_bytes()))) > 25
    assert [latency.signature for latency in result.comparison.latencies] == ["embed", "score"]


def test_labels_are_for_the_last_signature():
    model = serialize(graphs())
    labelled = Samples(UNSEEN, labels=chained(model, UNSEEN).argmax(axis=-1).reshape(-1))
    assert quantkit.compare(model, model, labelled, jobs=1).float_top1 == 100


def test_each_signature_may_still_have_samples_of_its_own():
    model = serialize(graphs())
    result = quantkit.quantize(model, {"embed": DATA, "score": 10 * normal(64, 16)}, io="int8", effort="fast", jobs=1)
    (scale,) = {port.scale for port in (*result.inputs, *result.outputs) if port.name == "code"}
    assert 0.2 < scale < 0.4 and result.samples == 128


def test_what_passes_between_calls_is_not_kept_in_the_sample():
    graph = load(serialize(graphs(has_style=True)))
    graph.links = {"code": "code"}
    steps = [("score", {"style": style}) for style in normal(5, 16)]
    with Runner(jobs=1) as runner:
        program = export_program(graph, runner, "the model")
        (sample,) = Feed([Calls([("embed", DATA[0]), *steps])], program)
        ((_, (outputs,)),) = runner.predict([program], [sample])
        with pytest.raises(QuantkitError, match="calls score with no code"):
            list(Feed([Calls(steps)], program))
    assert sample.nbytes == 4 * (8 + 5 * 16)
    score = Interpreter(model_content=serialize(graphs(has_style=True))).get_signature_runner("score")
    np.testing.assert_allclose(outputs[-1][0], score(code=outputs[0][0], style=steps[-1][1]["style"][None])["y"])


def test_ports_of_other_shapes_are_not_linked():
    with pytest.raises(QuantkitError, match="Cannot feed y to code: their shapes differ"):
        quantkit.quantize(serialize(graphs()), DATA, feedback={"y": "code"}, jobs=1)


@pytest.mark.parametrize(("taken", "feedback"), [("code", None), ("z", {"code": "z"})])
def test_a_model_of_a_bundle_is_calibrated_on_what_another_gives(taken, feedback):
    floats = {f"{name}.tflite": serialize({"main": graph}) for name, graph in graphs(taken=taken).items()}
    result = quantkit.quantize(task(floats), DATA, feedback=feedback, jobs=1)
    written = task_members(result.to_bytes())
    assert not any(map(float_ops, written.values())) and not result.warnings
    scores = [run(files["score.tflite"], *run(files["embed.tflite"], UNSEEN))[0] for files in (floats, written)]
    assert sqnr(*scores) > 25
    comparison = quantkit.compare(task(floats), result, UNSEEN, feedback=feedback, jobs=1)
    assert comparison.outputs[0].sqnr_db == pytest.approx(sqnr(*scores), abs=0.01)


def test_models_of_a_bundle_stay_apart_if_each_has_samples():
    bundle = task({f"{name}.tflite": serialize({"main": graph}) for name, graph in graphs().items()})
    data = {"embed.tflite": DATA, "score.tflite": normal(20, 16)}
    result = quantkit.quantize(bundle, data, effort="fast", jobs=1)
    assert {name: member.samples for name, member in result.members.items()} == {"embed.tflite": 64, "score.tflite": 20}
    assert set(quantkit.compare(bundle, result, data, jobs=1).members) == set(data)
