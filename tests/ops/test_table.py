"""Every claim of the op table, run on the real runtimes against the float model."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from quantkit.formats.programs import export_program
from quantkit.ops import table
from quantkit.plan.planner import Planner
from quantkit.recipe import Recipe, Rule
from quantkit.rewrite.rewriter import rewrite
from quantkit.runtime.runner import Runner
from quantkit.targets.ethos_u import npu_ops
from quantkit.targets.vela import Board, compile_for_npu
from quantkit.verify.verifier import check_invariants
from tests import stages
from tests.builder import Net, sqnr
from tests.ops.cases import LAYERS, OTHERS, add_case, kind_of
from tests.runtimes import on, python_for

GRANULARITIES = ("channel", "tensor", "block")
MIN_DB = {"int8": 33, "int16": 60, "dynamic": 33, "weight-only": 100, "float16": 100}
# 8 bits set the limit: those of the slopes and of the LSTM's weights, and those that the float op rounds to.
COARSE_DB = {("PRELU", "int16"): 45, ("FAKE_QUANT", "int16"): 45, ("UNIDIRECTIONAL_SEQUENCE_LSTM", "int16"): 40}


@pytest.fixture(scope="module")
def runner():
    with Runner(jobs=1) as runner:
        yield runner


@cache
def calibrated(runner, case, bits, granularity):
    net = Net()
    outputs, samples = add_case(net, case, bits, granularity)
    # The op is to stay as it is. With int8, some would be rewritten for XNNPACK. Two have no int16 kernel.
    in_int8 = {"HARD_SWISH": {"target": "micro"}, "RELU_0_TO_1": {}}
    in_int8["STABLEHLO_COMPOSITE"] = {"target": "qualcomm-npu"}
    as_they_are = Recipe(effort="fast", **in_int8.get(case, {"scheme": "int16"}))
    start = stages.calibrated(net.build(*outputs), samples, runner, as_they_are)
    return start, Planner(start.model, start.observed), outputs_of(runner, start.evaluator.reference, start)


def outputs_of(runner, program, start):
    calls = [call for _, (outputs,) in runner.predict([program], start.samples.kept) for call in outputs]
    return [np.stack(column) for column in zip(*calls, strict=True)]


def quantized(runner, case, precision, runtime, bits=8, granularity="channel"):
    """The case in exactly this form, with the float model's outputs."""
    kind = kind_of(case)
    start, planner, expected = calibrated(runner, case, bits, granularity)
    form = {"weight_bits": bits, "per_tensor": granularity == "tensor", "block_size": 32 * (granularity == "block")}
    plan = planner.plan(Recipe(scheme=precision, target=runtime, rules=[Rule(precision=precision, **form)]))
    for choice in (plan.choices[op.key] for op in start.model.ops() if op.kind == kind):
        if (case != kind and choice.reason) or "CMSIS-NN" in choice.message:
            # The planner may step back from a form at an awkward shape, or from one that only Micro's reference
            # kernel gets right. The numbers must still be right.
            assert choice.weights, choice.reason
            return quantized(runner, case, precision, runtime, choice.weights.bits, choice.weights.granularity)
        assert (choice.precision, choice.message) == (precision, "")
        assert not choice.weights or (choice.weights.bits, choice.weights.granularity) == (bits, granularity)
    assert kind in {op.kind for op in start.model.ops()}
    model = rewrite(start.model, plan)
    check_invariants(model, plan)
    return start, model, expected


def check_numbers(runner, case, precision, runtime, *form):
    python_for(runtime)
    start, model, expected = quantized(runner, case, precision, runtime, *form)
    kind = kind_of(case)
    if precision in ("int8", "int16"):
        assert not any(op.float_inputs() or op.float_outputs() for op in model.ops() if op.kind == kind)
    program = export_program(model, runner, kind)
    for xnnpack in (True, False) if runtime != "micro" else (False,):
        actual = outputs_of(runner, on(runtime, program, xnnpack), start)
        worst = min(sqnr(*pair) for pair in zip(expected, actual, strict=True))
        assert worst >= COARSE_DB.get((kind, precision), MIN_DB[precision]), f"{worst:.1f} dB, xnnpack={xnnpack}"


def claims_without_weights():
    for case in (*OTHERS, *LAYERS):
        row = table.TABLE[kind_of(case)]
        for precision in ("int8", "int16") if not row.weights or row.tied else ():
            yield from ((case, precision, runtime) for runtime in sorted(row.support(precision).runtimes))


def claims_with_weights():
    for case in LAYERS:
        row = table.TABLE[kind_of(case)]
        forms = {
            ("dynamic" if dtype == "float32" else dtype, bits): f for (dtype, bits), f in row.weights.forms.items()
        }
        if not row.tied and (case in table.TABLE or "odd" in case):
            forms |= {("weight-only", bits): form for bits, form in table.DEQUANTIZED.items()}
        for (precision, bits), form in forms.items():
            for granularity in GRANULARITIES:
                for runtime in sorted(getattr(form, granularity).runtimes):
                    yield case, precision, runtime, bits, granularity
        if case in table.TABLE:
            yield from ((case, "float16", runtime, 8, "channel") for runtime in sorted(table.FLOAT16.runtimes))


def test_every_row_has_a_case():
    assert {*LAYERS, *OTHERS} >= set(table.TABLE)


@pytest.mark.parametrize(("case", "precision", "runtime"), list(claims_without_weights()))
def test_op_gives_the_float_numbers(runner, case, precision, runtime):
    check_numbers(runner, case, precision, runtime)


@pytest.mark.parametrize(("case", "precision", "runtime", "bits", "granularity"), list(claims_with_weights()))
def test_weight_form_gives_the_float_numbers(runner, case, precision, runtime, bits, granularity):
    check_numbers(runner, case, precision, runtime, bits, granularity)


@pytest.mark.parametrize("kind", [kind for kind in table.TABLE if kind not in ("FAKE_QUANT", "FUNCTION")])
def test_xnnpack_takes_the_ops_that_the_table_says(runner, kind):
    start, model, _ = quantized(runner, kind, "int8", "litert")
    facts = runner.ask("describe", [export_program(model, runner, kind)], next(iter(start.samples.kept)).message)
    outside = {model.subgraphs[0].ops[position].kind for position in facts["outside_delegate"]}
    assert (kind not in outside) == table.TABLE[kind].xnnpack


@pytest.mark.parametrize("runtime", ["litert", "tflite-runtime"])
def test_dynamic_lstm_gives_the_float_numbers(runner, runtime):
    assert table.DYNAMIC_LSTM.runtimes == {"litert", "tflite-runtime"}
    check_numbers(runner, "UNIDIRECTIONAL_SEQUENCE_LSTM", "dynamic", runtime, 8, "tensor")


def test_litert_runs_whatever_another_runtime_does():
    """Calibration, the accuracy steps and verification without an extra all stand on this."""
    claims = {*claims_without_weights(), *claims_with_weights()}
    on_litert = {(case, precision, "litert", *form) for case, precision, _, *form in claims}
    assert on_litert - claims == {("UNIDIRECTIONAL_SEQUENCE_LSTM", "int16", "litert")}, "only that has a stand-in"


@pytest.mark.parametrize("accelerator", ["ethos-u55-128", "ethos-u65-256", "ethos-u85-256"])
@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_vela_places_the_ops_that_the_table_says(runner, precision, accelerator):
    python_for("vela")
    # Vela fails on this loop's counter and on int16 PRELU, and the others have no op of their own left to place.
    left_out = {"WHILE", "FAKE_QUANT", "ASSIGN_VARIABLE", "CAST", "FUNCTION", *["PRELU"] * (precision == "int16")}
    left_out.add("STABLEHLO_COMPOSITE")
    placed = set()
    # Each op is written in integers by a runtime that has it, whatever the target would have chosen.
    for target in ("micro", "litert"):
        kinds = {kind for kind, row in table.TABLE.items() if target in row.support(precision).runtimes} - left_out
        left_out |= kinds
        net, outputs, samples = Net(), [], {}
        for kind in sorted(kinds):
            results, more = add_case(net, kind)
            outputs, samples = outputs + results, samples | more
        as_they_are = Recipe(scheme=precision, target="micro") if target == "micro" else Recipe(scheme="int16")
        start = stages.calibrated(net.build(*outputs), samples, runner, as_they_are)
        recipe = Recipe(scheme=precision, target=target, rules=[Rule(precision=precision)])
        model = rewrite(start.model, Planner(start.model, start.observed).plan(recipe))
        path = export_program(model, runner, "all ops").path
        on_cpu = compile_for_npu(Path(path), runner.scratch_file(), Board(accelerator)).on_cpu
        placed |= kinds - {op.type for op in on_cpu}
    # The U85 takes only some forms of GATHER, and tests/targets/test_boards.py has one.
    assert placed == npu_ops(accelerator)[precision] - {"GATHER"}
