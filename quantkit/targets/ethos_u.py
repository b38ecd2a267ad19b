"""TFLite Micro with an Arm Ethos-U NPU. The result is the input of Arm's compiler, Vela."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from quantkit.errors import Kind, Notice, QuantkitError, listed
from quantkit.formats.importer import import_model
from quantkit.formats.source import open_source
from quantkit.graph.memory import ARENA_ALIGNMENT
from quantkit.graph.model import Edges, Model, Op
from quantkit.ops.table import COMPARISONS, TABLE
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner
from quantkit.targets import micro, vela
from quantkit.targets.deployment import Deployment, Examination, TrialRun
from quantkit.targets.micro_ops import MICRO_OPS
from quantkit.targets.runtimes import install_hint
from quantkit.targets.target import Target
from quantkit.targets.vela_arena import estimated_arena, measured_arena

# What Vela places on each NPU when the shapes allow. The tests compile every op to check these lists.
_EVERYWHERE = """
    ABS ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D EXP EXPAND_DIMS FULLY_CONNECTED LEAKY_RELU LOG
    LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE
    RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT SLICE SOFTMAX SPLIT SPLIT_V SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE
    SUB SUM TANH TILE TRANSPOSE TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK
"""
_IN_INT8 = "ARG_MAX BATCH_MATMUL ELU GELU HARD_SWISH PRELU RELU_0_TO_1 RELU_N1_TO_1"
_ON_THE_U85 = f"BATCH_MATMUL GATHER READ_VARIABLE REVERSE_V2 SELECT SELECT_V2 {' '.join(COMPARISONS)}"
_IN_INT8_ON_THE_U85 = "DIV"


def _is_u85(accelerator: str) -> bool:
    return accelerator.startswith("ethos-u85")


def npu_ops(accelerator: str) -> dict[str, frozenset[str]]:
    """By activation type."""
    is_u85 = _is_u85(accelerator)
    int16 = f"{_EVERYWHERE} {_ON_THE_U85 if is_u85 else ''}"
    int8 = f"{int16} {_IN_INT8} {_IN_INT8_ON_THE_U85 if is_u85 else ''}"
    return {"int8": frozenset(int8.split()), "int16": frozenset(int16.split())}


def _micro_lacks(kind: str, dtype: str) -> bool:
    return not micro.TARGET.runs(kind, TABLE[kind].support(dtype))


def _op_limits(board: vela.Board, op: Op, dtype: str) -> str:
    """An op that Micro lacks has no CPU to fall back to, so Vela is asked whether it takes this very one."""
    # The integer CAST ends in a QUANTIZE from int32, which Vela crashes on for the U85.
    if (op.kind, dtype) == ("PRELU", "int16") or (op.kind == "CAST" and _is_u85(board.accelerator)):
        return f"the target's compiler fails on its {dtype} form"
    if _micro_lacks(op.kind, dtype) and vela.is_installed() and not vela.takes(op, dtype, board):
        return f"Vela does not take it with these shapes, and micro has no correct {dtype} kernel for it"
    return micro.TARGET.op_limits(op, dtype)


def _loading_limits(board: vela.Board, op: Op, edges: Edges) -> str:
    refusal = micro.TARGET.loading_limits(op, edges)
    return "" if refusal and vela.is_installed() and vela.takes(op, "int8", board) else refusal


def _needing_the_npu(model: Model) -> list[Op]:
    """The ops that Micro cannot run on the CPU."""
    edges = Edges(*model.subgraphs)

    def needs(op: Op) -> bool:
        dtype = op.output.dtype if op.outputs and op.output.affine else None
        if op.kind in TABLE and dtype in ("int8", "int16") and _micro_lacks(op.kind, dtype):
            return True
        return op.kind != "CUSTOM" and (op.kind not in MICRO_OPS or bool(micro.TARGET.loading_limits(op, edges)))

    return list(filter(needs, model.ops()))


def _locate(target: Target, runner: Runner, program: Program) -> tuple[Program, list[Notice]]:
    kinds = sorted({op.type for op in _needing_the_npu(import_model(open_source(program.path)))})
    if not kinds:
        return micro.TARGET.locate(target, runner, program)
    warning = Notice(
        Kind.NOT_CHECKED,
        f"The result was run on litert, NOT ON micro, since only the NPU has its {listed(kinds)}. "
        "It runs on the board once Vela has compiled it.",
    )
    return program, [warning]


def _examine(board: vela.Board, trial: TrialRun) -> Examination:
    """Vela spends RAM on speed. If that misses the budget, it is given less to spend, and at last none."""
    usual = _compiled_for(board, trial)
    figures, arena_bytes = usual.deployment.vela, usual.deployment.arena_bytes or 0
    if trial.max_ram is None or figures is None or arena_bytes + ARENA_ALIGNMENT <= trial.max_ram:
        return usual
    share = max(trial.max_ram - ARENA_ALIGNMENT - (arena_bytes - figures.sram_bytes), 1)
    frugal = {
        f"--arena-cache-size {share}": replace(board, arena_cache_size=share),
        "--optimise Size": replace(board, optimise="Size"),
    }
    best = usual
    for flags, other in frugal.items():
        found = _compiled_for(other, trial)
        assert found.deployment.vela and found.deployment.arena_bytes and best.deployment.arena_bytes
        if found.deployment.arena_bytes < best.deployment.arena_bytes:
            own = replace(
                found.deployment.vela, flags=flags, usual_arena_bytes=arena_bytes, usual_cycles=figures.cycles
            )
            warning = Notice(Kind.TARGET, f"Give Vela {flags}. Without that, the arena takes {arena_bytes:,} bytes.")
            best = Examination(replace(found.deployment, vela=own), (warning, *found.warnings))
        if found.deployment.arena_bytes <= trial.max_ram:
            break
    return best


def _compiled_for(board: vela.Board, trial: TrialRun) -> Examination:
    """Compile the result, only to learn where Vela places each op and what memory the compiled file needs."""
    on_cpu = Deployment(uncompiled_arena_bytes=micro.TARGET.examine(trial).deployment.arena_bytes)
    if not vela.is_installed():
        text = (
            "Vela is not installed, so which ops the NPU takes was NOT CHECKED, and the arena is not known. "
            f"{install_hint('ethos-u')}"
        )
        return Examination(on_cpu, (Notice(Kind.NOT_CHECKED, text), *micro.age_warnings(trial.graph)))
    compiled = vela.compile_for_npu(Path(trial.program.path), trial.runner.scratch_file(), board)
    if stranded := _needing_the_npu(compiled.model):
        raise QuantkitError(
            f"Vela leaves {listed(f'{op.type} {op.name}' for op in stranded)} to the CPU, where Micro cannot run that, "
            "so nothing was written. Give it another precision in a recipe, or take it out of the model."
        )
    measured = measured_arena(compiled, trial.runner)
    deployment = replace(
        on_cpu,
        unaccelerated=compiled.on_cpu,
        ops_to_register=micro.op_types(compiled.model),
        arena_bytes=measured or estimated_arena(compiled),
        arena_estimated=not measured,
        vela=compiled.figures,
        accelerator=board.accelerator,
        partitions=sum(op.type == vela.NPU_OP for op in compiled.model.ops()),
    )
    warnings = micro.age_warnings(compiled.model)
    if not deployment.partitions:
        warnings += (Notice(Kind.TARGET, "Vela places NO OP on the NPU."),)
    return Examination(deployment, warnings)


def _configure(target: Target, options: Mapping[str, str]) -> Target:
    board = vela.choose_board(
        accelerator=options.get("vela_accelerator"),
        config=options.get("vela_config"),
        system_config=options.get("vela_system_config"),
        memory_mode=options.get("vela_memory_mode"),
    )
    return _for_board(target, board)


def _for_board(target: Target, board: vela.Board) -> Target:
    accelerated = npu_ops(board.accelerator)
    return replace(
        target,
        op_limits=partial(_op_limits, board),
        accelerated=accelerated,
        compiled_away={
            dtype: frozenset(kind for kind in kinds if _micro_lacks(kind, dtype))
            for dtype, kinds in accelerated.items()
        },
        loading_limits=partial(_loading_limits, board),
        examine=partial(_examine, board),
    )


_ANY_BOARD = replace(
    micro.TARGET,
    name="ethos-u",
    precisions=("int8", "int16"),
    weight_bits=(8,),
    table_bits=(),
    plans_arena=False,
    compiles=True,
    quantized_rules=micro.ANY_BOARD_RULES,
    extra="ethos-u",
    locate=_locate,
    options=("vela_accelerator", "vela_config", "vela_system_config", "vela_memory_mode"),
    configure=_configure,
)
TARGET = _for_board(_ANY_BOARD, vela.Board())
