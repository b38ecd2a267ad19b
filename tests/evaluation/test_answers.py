"""What each kind of output is taken for, and what its measures make of a known change."""

import numpy as np
import pytest

import quantkit
from quantkit.graph import codes
from tests.builder import Net, normal
from tests.evaluation.pairs import compare_outputs, warned

SIDE = 32
CELLS = 21  # Of a photo of that side, with strides of 8, 16 and 32.


def measures(comparison):
    return {measure.name: measure.value for measure in comparison.measures}


def softmax(logits):
    raised = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return raised / raised.sum(axis=-1, keepdims=True)


def trained_logits(*shape, seed=1):
    """One class stands out in each row."""
    winners = np.random.default_rng(seed).integers(shape[-1], size=shape[:-1])
    return normal(*shape, seed=seed) + 8 * np.eye(shape[-1], dtype="f")[winners]


def through_a_layer(net, x):
    width = x.shape[-1]
    return net.dense(x, weights=np.eye(width, dtype="f"), bias=np.zeros(width, "f"))


def compare_on_photos(expected, actual, then=lambda net, x: x, **options):
    """Of two models that take a photo and give these outputs, each a list of arrays with samples on the first axis."""

    def model(side):
        net = Net()
        net.input([1, SIDE, SIDE, 3], "photo")
        inputs = [[net.input([1, *one.shape[1:]], f"{name}{n}") for n, one in enumerate(expected)] for name in "ab"]
        return net.build(*(then(net, net("MUL", x, 1.0, name=f"y{n}")) for n, x in enumerate(inputs[side])))

    data = {"photo": normal(len(expected[0]), SIDE, SIDE, 3)}
    for name, outputs in zip("ab", (expected, actual), strict=True):
        data |= {f"{name}{n}": np.asarray(one, "f") for n, one in enumerate(outputs)}
    return quantkit.compare(model(0), model(1), data, jobs=1, **options)


def test_a_shift_of_all_logits_is_no_damage():
    logits = trained_logits(40, 10)
    found = compare_outputs(logits, logits + 5, then=through_a_layer)
    assert (found.task, found.verdict, found.warnings) == ("classes", "close", ())
    assert found.sqnr_db < 0 and measures(found) == pytest.approx({"kl": 0, "agreement": 100}, abs=1e-6)


def test_the_divergence_is_near_the_true_one():
    first, second = np.tile([[0.6, 0.4]], (30, 1)), np.tile([[0.5, 0.5]], (30, 1))
    exact = 0.6 * np.log(0.6 / 0.5) + 0.4 * np.log(0.4 / 0.5)
    assert measures(compare_outputs(first, second))["kl"] == pytest.approx(exact, rel=0.1)


def test_a_near_tie_is_forgiven_and_a_clear_answer_is_not():
    rows = np.array([[0.5, 0.45, 0.05], [0.9, 0.05, 0.05]] * 20)
    found = compare_outputs(rows, rows[:, [1, 0, 2]])
    assert (found.top1_agreement, measures(found)["agreement"]) == (0, 50)
    assert found.far and found.verdict == "damaged"


@pytest.mark.parametrize("width", [2, 5, 16])
def test_a_regression_is_a_plain_signal(width):
    values = 3 * normal(40, width)
    found = compare_outputs(values, values + 5, then=through_a_layer)
    assert (found.task, found.measures, found.far) == ("signal", (), True)


def test_a_waveform_is_no_embedding():
    waves = np.sin(np.arange(64) / 5 + 3 * normal(40, 1))
    assert (
        compare_outputs(waves, waves, then=lambda net, x: net.dense(x, weights=np.eye(48, 64, dtype="f"))).task
        == "signal"
    )


def test_blanks_do_not_hide_the_tokens_that_changed():
    tokens = np.zeros((30, 50), int)
    tokens[:, 7] = 1
    probabilities = 0.98 * np.eye(4)[tokens] + 0.005
    changed = probabilities.copy()
    changed[:, 7] = changed[:, 7, ::-1]
    found = compare_outputs(probabilities, changed)
    assert found.task == "tokens" and found.far and measures(found)["agreement"] < 50


def test_an_embedding_is_judged_by_its_direction_and_gets_no_top_1():
    vectors, noise = normal(40, 64), 0.05 * normal(40, 64, seed=2)
    found = compare_outputs(vectors, vectors + noise, then=lambda net, x: net("L2_NORMALIZATION", x))
    assert (found.task, found.top1_agreement) == ("embedding", None)
    assert measures(found)["cosine"] == pytest.approx(1 - 0.05**2 / 2, abs=2e-4)
    assert compare_outputs(vectors, vectors + noise, then=lambda net, x: net.dense(x, 48)).top1_agreement is None


def test_embeddings_that_are_all_alike_must_keep_their_neighbours():
    common, own = 30 * normal(1, 64), normal(60, 64, seed=2)
    found = compare_outputs(common + own, common + own + 2 * normal(60, 64, seed=3), task="embedding")
    assert measures(found)["cosine"] > 0.99 and found.far and warned(found, "Nearest neighbours")


def best_twenty(net, scores):
    values, ids = net.tensor([1, 20]), net.tensor([1, 20], "int32")
    net.op("TOPK_V2", [scores, net.constant(np.int32(20))], [values, ids])
    return ids


def test_a_ranked_list_may_change_its_order():
    scores = np.argsort(normal(30, 100), axis=1).astype("f")
    swapped = scores + np.where(scores % 2, -1.0, 1.0)
    found = compare_outputs(scores, swapped, then=best_twenty)
    assert (found.task, found.outputs[0].identical, measures(found)) == ("ranking", 0, {"overlap": 100})
    assert not found.warnings
    demoted = np.where(scores >= 96, 0, scores)
    found = compare_outputs(scores, demoted, then=best_twenty)
    assert found.far and measures(found) == pytest.approx({"overlap": 60})


def squares(width):
    masks = np.zeros((24, SIDE, SIDE, 1), "f")
    masks[:, 8:16, 8 : 8 + width] = 1
    return masks


@pytest.mark.parametrize("form", [lambda mask: mask, lambda mask: np.concatenate([1 - mask, mask], axis=3)])
def test_masks_go_by_their_overlap_without_the_background(form):
    found = compare_on_photos([form(squares(10))], [form(squares(8))])
    assert found.task == "masks" and measures(found) == pytest.approx({"mask_iou": 80}) and found.far


def test_a_depth_map_is_no_mask():
    depths = np.linspace(0, 1, SIDE)[:, None, None] * np.ones((24, SIDE, SIDE, 1))
    assert compare_on_photos([depths], [depths]).task == "signal"


def test_a_raw_head_is_neither_a_mask_nor_tokens():
    heads = trained_logits(24, 8, 8, 12)
    assert compare_on_photos([heads], [heads], then=through_a_layer).task == "signal"


def test_a_list_of_any_length_is_a_signal():
    net = Net()
    flat = net("RESHAPE", net.input([1, 4, 4, 3]), [48], shape=[48])
    places = net("WHERE", net("GREATER", flat, 0.0, dtype="bool", shape=[48]), dtype="int64", shape=[1, 1])
    model = net.build(net("GATHER_ND", flat, places, shape=[1]))
    assert quantkit.compare(model, model, normal(8, 4, 4, 3), jobs=1).task == "signal"


def test_key_points_move_by_a_share_of_their_object():
    points = 10 + 12 * np.random.default_rng(0).random((24, 7, 2))
    points[:, :2] = [[10, 10], [22, 22]]
    found = compare_on_photos([points.reshape(24, 14)], [(points + np.array([0.12, 0])).reshape(24, 14)])
    assert found.task == "keypoints" and measures(found) == pytest.approx({"distance": 1}, abs=0.01)


def head(further=0):
    """[sample, column, cell], with one confident cell whose box is half the photo wide."""
    table = np.zeros((24, 4 + 3 + further, CELLS), "f")
    table[:, :2] = np.random.default_rng(0).uniform(0.3, 0.7, (24, 2, CELLS))
    table[:, 2:4] = 0.5
    table[:, 4:7] = 0.01
    table[:, 5, 3] = 0.8
    return table


def test_rows_of_no_confidence_count_for_nothing():
    noisy = head()
    noisy[:, 2:4, 4:] *= 3
    noisy[:, 4:, 4:] = 0.15
    found = compare_on_photos([head()], [noisy])
    assert found.sqnr_db < 5 and (found.task, found.verdict, found.warnings) == ("detections", "close", ())


def test_a_confident_row_counts_by_its_box_and_its_score():
    changed = head()
    changed[:, 2, 3] *= 0.85
    changed[:, 5, 3] = 0.75
    found = compare_on_photos([head()], [changed])
    assert measures(found) == pytest.approx({"scores": 5, "box_iou": 85}, abs=0.01)
    assert found.far and warned(found, "IoU of confident boxes")


def test_an_invented_detection_counts_by_its_score():
    invented = head()
    invented[:, 6, 10] = 0.61
    assert measures(compare_on_photos([head()], [invented]))["scores"] == pytest.approx(30, abs=0.01)


def test_a_detectors_masks_are_drawn_from_its_prototypes():
    table = head(further=2)
    table[:, :2] = 0.5
    table[:, 7:] = np.array([2, -2])[:, None]
    prototypes = np.ones((24, 8, 8, 2), "f") * [1, 0]
    cut = prototypes.copy()
    cut[:, 2] = [0, 1]
    assert measures(compare_on_photos([table, prototypes], [table, cut]))["mask_iou"] == pytest.approx(75)


def test_a_detectors_key_points_move_by_a_share_of_their_box():
    table = head(further=6)
    table[:, 7:] = np.array([1.2, 0.5, 0.9, 0.4, 0.6, 0.9])[:, None]
    moved = table.copy()
    moved[:, [7, 10]] += 0.01
    assert measures(compare_on_photos([table], [moved]))["distance"] == pytest.approx(2, abs=0.01)


def test_the_user_can_name_the_task():
    probabilities = softmax(trained_logits(30, 10))
    assert compare_outputs(probabilities, probabilities, task="signal").measures == ()
    scores = normal(30, 40)
    for task, name in (("classes", "kl"), ("ranking", "overlap"), ("embedding", "cosine"), ("keypoints", "distance")):
        assert name in measures(compare_outputs(scores, scores, task=task))
    for task in ("detections", "masks"):
        with pytest.raises(quantkit.QuantkitError, match=f'No output of this model fits `task="{task}"`'):
            compare_outputs(scores, scores, task=task)
    with pytest.raises(quantkit.QuantkitError, match="task must be one of"):
        compare_outputs(scores, scores, task="class")


def test_the_recipe_keeps_the_task_and_labels_change_no_byte(tmp_path):
    net = Net()
    model, samples = net.build(net.dense(net.dense(net.input([1, 8], "x"), 16, codes.RELU), 6)), normal(96, 8)
    result = quantkit.quantize(model, samples, task="classes", jobs=1)
    result.recipe.save(tmp_path / "recipe.toml")
    again = quantkit.quantize(model, {"x": samples, "labels": np.arange(96) % 6}, recipe=tmp_path / "recipe.toml")
    assert again.comparison.task == "classes" and again.to_bytes() == result.to_bytes()
    assert quantkit.compare(model, result, samples, jobs=1).task == "classes"


def test_nan_is_damage_whatever_the_task():
    probabilities = softmax(trained_logits(30, 10))
    broken = probabilities.copy()
    broken[3, 0] = -1
    found = compare_outputs(probabilities, broken, then=lambda net, x: net("LOG", x))
    assert found.task == "classes" and found.far


@pytest.mark.parametrize(("count", "verdict"), [(8, "unsure"), (19, "unsure"), (20, "close")])
def test_too_few_samples_are_never_green(count, verdict):
    values = normal(count, 6)
    found = compare_outputs(values, values + 1e-3 * normal(count, 6, seed=2))
    assert found.verdict == verdict and (found.sqnr_low_db is None) == (verdict == "unsure")
    assert ('class="verdict good"' in found._repr_html_()) == (verdict == "close")


def test_nor_are_samples_that_give_the_task_an_interval_and_the_sqnr_none():
    logits = trained_logits(30, 10)
    shifted = logits + 5 * (np.arange(30) == 0)[:, None] + 1e-2 * np.sign(normal(30, 10, seed=2))
    found = compare_outputs(0.3 * logits, 0.3 * shifted, then=through_a_layer, task="classes")
    assert found.measures[0].high < 1e-4 and (found.sqnr_low_db, found.verdict) == (None, "noisy")


def test_the_verdict_goes_by_the_interval():
    """One sample in forty makes nearly all of the error."""
    values = np.sign(normal(40, 6))

    def with_a_hard_sample(sqnr_db):
        noise = np.zeros((40, 6))
        noise[0] = np.sqrt(40 * 10 ** (-sqnr_db / 10))
        return compare_outputs(values, values + noise)

    steady, borderline, ruined = map(with_a_hard_sample, (27, 14, 11))
    assert steady.verdict == "noisy" and steady.sqnr_low_db < 25 < steady.sqnr_db
    assert borderline.verdict == "unsure" and warned(borderline, "MAY BE DAMAGED") and not borderline.far
    assert ruined.verdict == "damaged"


def test_the_cosine_and_the_recall_of_embeddings():
    labels = np.arange(60) % 3
    vectors = 4 * normal(3, 32)[labels] + normal(60, 32, seed=2)
    turned = np.roll(vectors, 1, axis=1)
    cosine, recall = compare_outputs(vectors, turned, task="embedding", metric=["cosine", "recall"]).metrics
    by_row = (vectors * turned).sum(axis=1) / (vectors**2).sum(axis=1)
    assert cosine.quantized_value == pytest.approx(by_row.mean(), abs=1e-6)
    # Each model looks among its own vectors, so turning all of them alike changes no neighbour.
    assert (recall.title, recall.float_value, recall.quantized_value) == ("Recall at 6", None, 100)
    found = compare_outputs(vectors, normal(60, 32, seed=3), labels, task="embedding", metric="recall", max_drop=5)
    (recall,) = found.metrics
    assert recall.float_value == 100 and 15 < recall.quantized_value < 55 and found.missed
    assert found.quantized_top1 is None


def test_the_recall_of_a_ranked_list():
    scores = np.argsort(normal(30, 100), axis=1).astype("f")
    demoted = np.where(scores >= 98, 0, scores)
    (recall,) = compare_outputs(scores, demoted, then=best_twenty, metric="recall").metrics
    assert (recall.title, recall.quantized_value) == ("Recall at 10", pytest.approx(80))
    labels = np.where(np.arange(30) < 6, scores.argmax(axis=1), (scores == 95).argmax(axis=1))
    (recall,) = compare_outputs(scores, demoted, labels, then=best_twenty, metric="recall").metrics
    assert (recall.float_value, recall.quantized_value) == (100, pytest.approx(80))


@pytest.mark.parametrize("metric", ["cosine", "recall"])
def test_neither_is_for_a_lone_value(metric):
    with pytest.raises(quantkit.QuantkitError, match="makes no sense"):
        compare_outputs(normal(30, 1), normal(30, 1), metric=metric)
