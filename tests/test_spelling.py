import inspect
import re
from dataclasses import fields

import click
import pytest

import quantkit
from quantkit import api, spelling
from quantkit.cli.main import cli, run
from quantkit.spelling import as_flags, spelled
from tests.builder import Net


@pytest.mark.parametrize(
    ("message", "in_python"),
    [
        ("Try --scheme int16, or --io float.", 'Try `scheme="int16"`, or `io="float"`.'),
        ("Missed --max-drop 0.5: it fell.", "Missed `max_drop=0.5`: it fell."),
        ("--max-size alone chooses bits.", "`max_size=...` alone chooses bits."),
        ("--no-header if it is, or --per-tensor 3", "`Samples(header=False)` if it is, or `per_tensor=True` 3"),
        (
            "Give --normalize -1..1 or --mean 1,2.5,3.",
            'Give `Samples(normalize="-1..1")` or `Samples(mean=(1,2.5,3))`.',
        ),
        ("Give --mean 1 --std 2.", "Give `Samples(mean=1, std=2)`."),
        ("Give --data INPUT=PATH.", 'Give `data={"INPUT": PATH}`.'),
        ("Run `quantkit compare --layers --runtime gpu`.", 'Run `quantkit.compare(layers=True, runtime="gpu")`.'),
        ("It is `--box-layout grid,xywh`.", 'It is `box_layout="grid,xywh"`.'),
        ("Vela said --optimise of a--data/--data.npy", "Vela said --optimise of a--data/--data.npy"),
    ],
)
def test_flags_become_arguments(message, in_python):
    assert spelled(message) == in_python == spelled(in_python)
    with as_flags():
        assert spelled(message) == message


def test_every_flag_that_python_has_is_spelled_as_its_argument():
    of_samples = {field.name for field in fields(quantkit.Samples)} - {"source"}
    verbs = (quantkit.quantize, quantkit.tune, quantkit.compare)
    of_verbs = {*api.Options.__annotations__, *(name for verb in verbs for name in inspect.signature(verb).parameters)}
    options = [p for command in cli.commands.values() for p in command.params if isinstance(p, click.Option)]
    shared = [option for option in options if option.name in of_samples | of_verbs and option.name != "executor"]
    for option in shared:
        argument = f"{option.name}={True if option.is_flag else '...'}"
        assert spelled(option.opts[-1]) == (f"`Samples({argument})`" if option.name in of_samples else f"`{argument}`")
    known = f"{spelling.SWITCHES} {spelling.OF_SAMPLES} {spelling.OF_VERBS}".split()
    assert {f"--{name}" for name in known} == {option.opts[-1] for option in shared}


def test_each_user_is_told_in_their_own_terms(tmp_path, capsys):
    net = Net()
    path = tmp_path / "model.tflite"
    path.write_bytes(net.build(net.dense(net.input([1, 16]), 4)))
    with pytest.raises(quantkit.QuantkitError, match=re.escape('`scheme="dynamic"` computes in float')) as error:
        quantkit.quantize(path, scheme="dynamic", io="int8")
    assert "--" not in str(error.value)
    assert run(["quantize", str(path), "-o", str(tmp_path / "out.tflite"), "--scheme", "dynamic", "--io", "int8"]) == 2
    assert "--scheme dynamic computes in float" in capsys.readouterr().err


def test_the_warning_of_no_samples_is_spelled_for_whoever_reads_it(tmp_path, capsys):
    net = Net()
    model = tmp_path / "model.tflite"
    model.write_bytes(net.build(net.dense(net.input([1, 64]), 64)))
    assert run(["quantize", str(model), "--scheme", "dynamic", "-o", str(tmp_path / "out.tflite")]) == 0
    assert "Run `quantkit compare`" in capsys.readouterr().err
    assert "Run `quantkit.compare()`" in quantkit.quantize(model, scheme="dynamic").warnings[-1]
