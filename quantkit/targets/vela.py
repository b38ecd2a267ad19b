"""Asks Arm's Vela compiler which ops an Ethos-U NPU leaves to the CPU, and what the model then costs."""

import configparser
import csv
import importlib.util
import logging
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np

from quantkit.errors import QuantkitError, listed
from quantkit.files import open_text
from quantkit.formats.exporter import model_bytes
from quantkit.formats.importer import import_model
from quantkit.formats.source import open_source
from quantkit.graph.model import Model, Op, Quantization, Subgraph, Tensor
from quantkit.kernels.affine import Range, covering
from quantkit.targets.deployment import CpuOp, VelaFigures
from quantkit.targets.runtimes import install_hint

_log = logging.getLogger(__name__)

ACCELERATORS = (
    *(f"ethos-u55-{macs}" for macs in (32, 64, 128, 256)),
    *(f"ethos-u65-{macs}" for macs in (256, 512)),
    *(f"ethos-u85-{macs}" for macs in (128, 256, 512, 1024, 2048)),
)
DEFAULT_ACCELERATOR = "ethos-u55-128"
# The custom op that stands for each partition in a compiled model.
NPU_OP = "ethos-u"
# This only ends a hang. Models that fit a microcontroller compile in seconds.
_TIMEOUT_SECONDS = 1800
# Every plan asks about the same ops again, and each answer takes Vela a third of a second.
_REMEMBERED_OPS = 1024
# Enough of its last line to show the cause, without flooding the message.
_MAX_QUOTED_CHARACTERS = 300
# The unit of memory in its summary.
_KIB = 1024
_REASON = re.compile(r"operator: (\w+), ofm: '(.*)'\nReason: (.*)")
_REMEDY = "Use --target micro to run the model on the CPU alone."


@dataclass(frozen=True)
class Board:
    """What Vela compiles for."""

    accelerator: str = DEFAULT_ACCELERATOR
    config: str | None = None
    """The text of a configuration file."""
    system_config: str | None = None
    memory_mode: str | None = None
    optimise: Literal["Size", "Performance"] | None = None
    """Size takes the least SRAM. Performance, which is Vela's default, spends up to `arena_cache_size` on speed."""
    arena_cache_size: int | None = None
    """In bytes. It overrides the memory mode's."""


@dataclass(frozen=True)
class Compiled:
    """What Vela made of a model."""

    model: Model
    content: bytes = field(repr=False)
    on_cpu: tuple[CpuOp, ...]
    figures: VelaFigures


def is_installed() -> bool:
    return importlib.util.find_spec("ethosu") is not None


def choose_board(
    accelerator: str | None, config: str | None, system_config: str | None, memory_mode: str | None
) -> Board:
    """Check the user's choices now, since Vela itself runs only after all the work is done."""
    accelerator = accelerator or DEFAULT_ACCELERATOR
    if accelerator not in ACCELERATORS:
        raise QuantkitError(f"vela_accelerator must be one of {', '.join(ACCELERATORS)}, not {accelerator!r}.")
    if config is None:
        if system_config or memory_mode:
            raise QuantkitError(
                "--vela-system-config and --vela-memory-mode name sections of a file. Add --vela-config."
            )
        return Board(accelerator)
    parser = configparser.ConfigParser()
    try:
        with open_text(_config_path(config), f"Vela's configuration {config}") as file:
            text = file.read()
        parser.read_string(text, config)
    except (ValueError, configparser.Error) as error:
        raise QuantkitError(f"Vela's configuration {config} is not a valid .ini file: {error}") from error
    system_config = _section(parser, "System_Config", system_config, config)
    memory_mode = _section(parser, "Memory_Mode", memory_mode, config)
    return Board(accelerator, text, system_config, memory_mode)


def _config_path(config: str) -> Path:
    """The user's file, or else one that comes with Vela, such as Arm/vela.ini."""
    package = importlib.util.find_spec("ethosu")
    folders = (package.submodule_search_locations or []) if package else []
    candidates = [Path(config), *(Path(folder, "config_files", config) for folder in folders)]
    return next((path for path in candidates if path.exists()), candidates[0])


def _section(parser: configparser.ConfigParser, kind: str, chosen: str | None, config: str) -> str:
    """The name of the section of this kind to use. Vela needs one, but a file that has just one needs no choice."""
    names = [section.removeprefix(f"{kind}.") for section in parser.sections() if section.startswith(f"{kind}.")]
    if not names:
        raise QuantkitError(f"Vela's configuration {config} has no [{kind}.NAME] section. Add one.")
    if chosen is None and len(names) == 1:
        return names[0]
    if chosen is not None and chosen in names:
        return chosen
    flag = f"--vela-{kind.lower().replace('_', '-')}"
    problem = f"has no [{kind}.{chosen}]" if chosen else f"has several {kind} sections"
    raise QuantkitError(f"Vela's configuration {config} {problem}. Give {flag} one of {listed(names, 20)}.")


def compile_for_npu(path: Path, folder: Path, board: Board | None = None) -> Compiled:
    """Compile into a folder that holds no earlier result."""
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-P", "-m", "ethosu.vela", str(path), *_arguments(board or Board(), folder)]
    _log.info("Running Vela with %s", " ".join(command[5:]))
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise QuantkitError(f"Vela did not finish in {_TIMEOUT_SECONDS} s. {_REMEDY}") from error
    output = (done.stdout + done.stderr).decode(errors="replace").strip()
    compiled = folder / f"{path.stem}_vela.tflite"
    if done.returncode or not compiled.exists():
        last_line = output.rpartition("\n")[2][:_MAX_QUOTED_CHARACTERS]
        remedy = f"Check the --vela options. {_REMEDY}" if board and board.config else _REMEDY
        raise QuantkitError(
            f"Vela cannot compile the quantized model (status {done.returncode}: {last_line}). {remedy}"
        )

    # Vela succeeds even if it maps nothing, so the compiled file is what tells. Its output adds the reasons.
    content = compiled.read_bytes()
    model = import_model(open_source(content))
    reasons = {(kind, name): reason for kind, name, reason in _REASON.findall(output)}
    left = [op for op in model.ops() if op.type != NPU_OP]
    on_cpu = tuple(CpuOp(op.type, op.name, reasons.get((op.type, op.name), "")) for op in left)
    return Compiled(model, content, on_cpu, _figures(folder, len(content)))


def _figures(folder: Path, file_bytes: int) -> VelaFigures:
    """From the summary that Vela writes beside the compiled file."""
    try:
        (summary,) = folder.glob("*_summary_*.csv")
        (row,) = csv.DictReader(summary.read_text(encoding="utf-8").splitlines())

        def used(memory: str) -> int:
            return round(float(row[f"{memory}_memory_used"]) * _KIB)

        return VelaFigures(
            sram_bytes=used("sram"),
            dram_bytes=used("dram"),
            flash_bytes=used("on_chip_flash") + used("off_chip_flash"),
            file_bytes=file_bytes,
            cycles=round(float(row["cycles_total"])),
            clock_mhz=float(row["core_clock"]) / 1e6,
            system_config=row["system_config"],
            memory_mode=row["memory_mode"],
            arena_memory=row["feature_map_storage_area"],
        )
    except (KeyError, ValueError) as error:
        raise QuantkitError(f"Vela's summary cannot be read ({error}). {install_hint('ethos-u')}") from error


def takes(op: Op, dtype: str, board: Board) -> bool:
    """Whether the NPU takes a float op, alone, once that is quantized to this type. The op must have no weights."""
    affine = covering(Range(-1, 1), dtype)

    def anonymous(number: int, tensor: Tensor) -> Tensor:
        """Ops that differ only in their names and real values give the same file, which is compiled once."""
        twin = replace(tensor, key=str(number), name=str(number))
        if tensor.is_float:
            data = None if tensor.data is None else np.zeros(tensor.shape, dtype)
            return replace(twin, dtype=dtype, data=data, quantization=Quantization.of(affine))
        return twin

    twins = {tensor: anonymous(number, tensor) for number, tensor in enumerate((*op.operands, *op.outputs))}
    results = [twins[tensor] for tensor in op.outputs]
    alone = replace(op, inputs=[tensor and twins[tensor] for tensor in op.inputs], outputs=results)
    inputs = [tensor for tensor in dict.fromkeys(alone.operands) if tensor.data is None]
    return _takes_all(model_bytes(Model([Subgraph("op", "op", inputs, results, [alone])])), board)


@lru_cache(maxsize=_REMEMBERED_OPS)
def _takes_all(content: bytes, board: Board) -> bool:
    with tempfile.TemporaryDirectory(prefix="quantkit-") as folder:
        path = Path(folder, "op.tflite")
        path.write_bytes(content)
        try:
            return not compile_for_npu(path, Path(folder), board).on_cpu
        except QuantkitError:
            return False


def _arguments(board: Board, folder: Path) -> list[str]:
    options = {
        "accelerator-config": board.accelerator,
        "output-dir": str(folder),
        "system-config": board.system_config,
        "memory-mode": board.memory_mode,
        "optimise": board.optimise,
        "arena-cache-size": board.arena_cache_size,
    }
    if board.config is not None:
        # Vela has rules of its own for relative paths and suffixes, which a copy avoids.
        copy = folder.absolute() / "board.ini"
        copy.write_text(board.config, encoding="utf-8")
        options["config"] = str(copy)
    return [f"--{name}={value}" for name, value in options.items() if value is not None]
