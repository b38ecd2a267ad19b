"""The steps of the first kind change no output: order, memory plan, pieces, stripes, dropped bytes and tables."""

import os
from dataclasses import replace

import numpy as np
import pytest

from quantkit.device.forms import Form
from quantkit.device.prices import GRIDS, Pricer
from quantkit.device.stretches import stripings
from quantkit.device.stripes import Stretch
from quantkit.formats.programs import export_program
from quantkit.graph.lookup_tables import decoded, has_tables
from quantkit.graph.memory import lifetimes, ram_bytes
from quantkit.graph.structure import check_structure
from quantkit.runtime.program import Call, Sample
from quantkit.runtime.runner import Runner
from tests.builder import load, normal, quantized
from tests.device.random_cnns import RandomCnn
from tests.runtimes import on, python_for

SEEDS = range(int(os.environ.get("QUANTKIT_CNNS", "12")))
SETTINGS = [{}, {"weight_bits": 3}, {"scheme": "int16"}, {"weight_bits": 4}, {"io": "float", "keep_float": "*/1?"}, {}]


@pytest.fixture(scope="module")
def runner():
    with Runner(jobs=1) as runner:
        yield runner


def random_stretches(form, random):
    """Any that the prices allow, however wasteful."""
    main = form.model.subgraphs[0]
    pricer = Pricer(main, form.scratch)
    found = []
    last = len(main.ops) - 1
    while last >= 0:
        allowed = np.argwhere(np.isfinite(pricer.ending_at(last).peaks))
        if len(allowed) and random.random() < 0.8:
            earlier, grid = allowed[random.integers(len(allowed))].tolist()
            found.append(Stretch(last - earlier, last, GRIDS[grid]))
            last -= earlier
        last -= 1
    return tuple(found)


def forms_of(plain, random):
    yield plain
    form = plain.reordered() or plain
    yield replace(form, is_planned=True)
    layers = (op for op in form.model.ops() if op.kind in ("CONV_2D", "FULLY_CONNECTED"))
    form = form.in_pieces({op.key: 8 for op in layers if op.output.shape[-1] > 9 and random.random() < 0.5})
    yield replace(form, has_names=False, has_bias_scales=False)
    best = stripings(form.model.subgraphs[0], form.scratch)[-1].stretches
    for stretches in (best, random_stretches(form, random)):
        yield replace(form, stretches=stretches, is_planned=True, has_names=False, has_bias_scales=False)


def assert_apart(graph):
    lives = [life for life in lifetimes(graph.subgraphs[0]) if life.tensor in graph.arena_offsets]
    starts = np.array([graph.arena_offsets[life.tensor] for life in lives])
    stops = starts + [ram_bytes(life.tensor) for life in lives]
    firsts, lasts = np.array([life.first for life in lives]), np.array([life.last for life in lives])
    meet = (
        (firsts[:, None] <= lasts) & (lasts[:, None] >= firsts) & (starts[:, None] < stops) & (stops[:, None] > starts)
    )
    assert meet.sum() == len(lives) and not (starts % 16).any()


@pytest.mark.parametrize(
    ("seed", "runtime"), [*((seed, "micro") for seed in SEEDS), *((seed, "litert") for seed in SEEDS[::5])]
)
def test_every_form_of_a_random_cnn_gives_the_same_outputs(runner, seed, runtime):
    python_for(runtime)
    cnn = RandomCnn(seed)
    content = cnn.build()
    settings = SETTINGS[seed % len(SETTINGS)]
    result = load(quantized(content, normal(4, *cnn.shape), target="micro", **settings))
    plain = Form(decoded(result), table_bits=3 * has_tables(result))
    samples = [Sample((Call(0, (values,)),)) for values in normal(2, *cnn.shape, seed=3)]

    def outputs(graph):
        program = on(runtime, export_program(graph, runner, "a form"), xnnpack=False)
        return [output for _, ((found,),) in runner.predict([program], samples) for output in found]

    expected = outputs(plain.model)
    assert len(np.unique(expected[-1])) > 1
    for form in forms_of(plain, np.random.default_rng(seed)):
        check_structure(form.graph)
        if form.is_planned:
            assert_apart(form.graph)
        actual = outputs(form.graph if runtime == "micro" else decoded(form.graph))
        assert all(np.array_equal(*pair) for pair in zip(expected, actual, strict=True)), form
