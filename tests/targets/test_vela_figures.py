"""What Vela says of the compiled file, and the arena that the firmware needs for it."""

import re
import subprocess
import sys

import pytest

import quantkit
from quantkit.cli.deployment import show_deployment
from quantkit.formats.compiled import planned_bytes
from quantkit.runtime.runner import Runner
from quantkit.targets import vela, vela_arena
from tests.builder import Net, normal
from tests.runtimes import python_for


@pytest.fixture(scope="module")
def result():
    python_for("vela")
    net = Net()
    model = net.build(net.conv(net.conv(net.conv(net.input((1, 48, 48, 3)), 32), 32), 2))
    return quantkit.quantize(model, normal(8, 48, 48, 3), target="ethos-u", effort="fast", jobs=1)


def compiled_for(result, folder, **settings):
    result.save(folder / "model.tflite")
    return vela.compile_for_npu(folder / "model.tflite", folder / "out", vela.Board(**settings))


def test_the_figures_are_those_that_vela_prints(result, tmp_path, capsys):
    result.save(tmp_path / "model.tflite")
    command = [sys.executable, "-m", "ethosu.vela", "model.tflite", "--accelerator-config=ethos-u55-128"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    figures = result.deployment.vela
    assert re.search(rf"Total SRAM used +{figures.sram_bytes / 1024:.2f} KiB", printed)
    assert re.search(rf"Flash used +{figures.flash_bytes / 1024:.2f} KiB", printed)
    assert figures.file_bytes == (tmp_path / "output" / "model_vela.tflite").stat().st_size
    show_deployment(result)
    summary = capsys.readouterr().out
    assert f"{figures.sram_bytes} bytes of SRAM" in summary and f"{figures.cycles:,} cycles" in summary


def test_the_arena_holds_velas_plan_and_micros_records(result):
    python_for("micro")
    deployment = result.deployment
    assert not deployment.arena_estimated
    assert 500 < deployment.arena_bytes - deployment.vela.sram_bytes < 4000


def test_optimising_for_size_trades_cycles_for_sram(result, tmp_path):
    small = compiled_for(result, tmp_path, optimise="Size").figures
    assert small.sram_bytes < result.deployment.vela.sram_bytes / 2


def test_an_arena_in_dram_is_not_sized_by_the_cache(result, tmp_path):
    python_for("micro")
    compiled = compiled_for(result, tmp_path, accelerator="ethos-u65-256", arena_cache_size=4096)
    assert compiled.figures.arena_memory == "DRAM" and compiled.figures.sram_bytes <= 4096
    planned = planned_bytes(compiled.content, compiled.model)
    with Runner(jobs=1) as runner:
        measured = vela_arena.measured_arena(compiled, runner)
    assert 48 * 48 * 3 < planned < measured <= vela_arena.estimated_arena(compiled)


def test_the_headers_usual_arena_holds_the_array_and_the_compiled_file(result, tmp_path):
    from tflite_micro import runtime

    result.save_c_array(tmp_path / "m.c")
    sizes = dict(re.findall(r"#define M_(\w*)ARENA_SIZE (\d+)", (tmp_path / "m.h").read_text()))
    assert int(sizes[""]) >= int(sizes["COMPILED_"]) == result.deployment.arena_bytes + 16
    runtime.Interpreter.from_bytes(result.to_bytes(), arena_size=int(sizes[""]))
