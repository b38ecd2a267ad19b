"""Flags that several commands share. Each arrives under the name of the Python argument."""

import math
import re
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import click

from quantkit.cli.help import Decorator, Group
from quantkit.cli.outputs import OUTPUT
from quantkit.cli.sample_options import sample_options
from quantkit.data.feed import CALIBRATION_SAMPLES
from quantkit.recipe import CHOICES
from quantkit.runtime.remote import dask_executor
from quantkit.runtime.runner import DEFAULT_TIMEOUT
from quantkit.spelling import flag
from quantkit.targets.catalog import builtin_targets

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def stacked(*decorators: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def choice(name: str, help: str, default: str | None = None, group: Group = Group.USUAL) -> Decorator:
    return group.option(flag(name), type=click.Choice(CHOICES[name]), default=default, help=help)


def target_option(help: str, default: str | None = None) -> Decorator:
    """The names go in the help, since they are too many for one line."""
    purpose, _, rest = help.partition(".")
    text = f"{purpose}: {', '.join(builtin_targets())}, or a profile's FILE.toml.{rest}"
    return click.option("--target", metavar="TARGET", default=default, help=text)


def required(data: Any) -> Any:
    if data is None:
        raise click.UsageError("Missing option '--data'.")
    return data


def _pair(_context: click.Context, _parameter: click.Parameter, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not two numbers with a comma between them, such as 0,255.") from None
    return low, high


def _bytes(_context: click.Context, _parameter: click.Parameter, text: str | None) -> int | None:
    """Reads a size such as 250KB. Rounding first keeps 0.29MB from falling a byte short."""
    if text is None:
        return None
    if not (parts := re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) *([kmg]i?)?b?", text.strip().lower())):
        raise click.BadParameter(f"{text!r} is not a size, such as 250000, 250KB or 1.5MiB.")
    return math.floor(round(float(parts[1]) * _UNITS[parts[2] or ""], 3))


def _cluster(context: click.Context, _parameter: click.Parameter, address: str | None) -> Executor | None:
    return None if address is None else context.with_resource(dask_executor(address))


def _feedback(_context: click.Context, _parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str] | None:
    if not all("=" in text for text in texts):
        raise click.BadParameter("write it as OUTPUT=INPUT.")
    return dict(text.split("=", 1) for text in texts) or None


runtime_python_option = Group.RUNNING.option(
    "--runtime-python", metavar="PATH", help="Run the quantized model with this Python's copy of the runtime."
)

member_option = Group.RUNNING.option(
    "--member", multiple=True, metavar="NAME", help="Work on this model of a bundle. May be repeated.  [default: all]"
)
task_option = Group.JUDGING.option(
    "--task",
    type=click.Choice(CHOICES["task"]),
    metavar="TASK",
    help=f"What the outputs hold, and so how they are judged: {', '.join(CHOICES['task'])}.  [default: recognized]",
)
json_option = Group.RUNNING.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

run_options = stacked(
    Group.RUNNING.option("--jobs", type=int, metavar="N", help="Worker processes.  [default: all cores]"),
    Group.RUNNING.option(
        "--timeout", type=float, metavar="SECONDS", help=f"For one call of a model.  [default: {DEFAULT_TIMEOUT:g}]"
    ),
    Group.RUNNING.option(
        "--scheduler", "executor", metavar="ADDRESS", callback=_cluster, help="Run samples on a Dask cluster."
    ),
    Group.RUNNING.option(
        "--progress/--no-progress", default=None, help="Progress bars on stderr.  [default: in a terminal]"
    ),
    json_option,
)

report_options = stacked(
    click.option(
        "--report", type=OUTPUT, metavar="FILE.html", help="Write the result as one page, with plots of the layers."
    ),
    Group.FILES.option("--report-samples", is_flag=True, help="Put pictures and names of samples in the report."),
    Group.FILES.option(
        "--explorer", type=OUTPUT, metavar="FILE.json", help="Write each layer's error for Model Explorer."
    ),
)

data_options = stacked(
    sample_options,
    Group.AUDIO_AND_TEXT.option(
        "--tokenizer",
        metavar="FILE",
        help="A tokenizer.json, SentencePiece model or vocab.json, to read or write text.  [default: the bundle's]",
    ),
    Group.AUDIO_AND_TEXT.option(
        "--language", metavar="CODE", help="For Whisper, such as en.  [default: heard in each sample]"
    ),
    Group.AUDIO_AND_TEXT.option(
        "--prompt", metavar="TEXT", help="An encoder-decoder's first tokens.  [default: the tokenizer's]"
    ),
    member_option,
    Group.SAMPLES.option(
        "--samples",
        type=int,
        metavar="N",
        help=f"Use an even subset; 0 for all.  [default: {CALIBRATION_SAMPLES} to calibrate, all to compare]",
    ),
    Group.SAMPLES.option("--seed", type=int, help="Chooses that subset.  [default: 0]"),
    choice("state", "Whether a stateful model's state carries from sample to sample.", group=Group.SAMPLES),
    Group.SAMPLES.option(
        "--feedback", multiple=True, metavar="OUTPUT=INPUT", callback=_feedback, help="Feed an output to a later call."
    ),
)

device_budgets = stacked(
    click.option("--max-ram", metavar="SIZE", callback=_bytes, help="The largest arena, for micro and ethos-u."),
    click.option("--max-size", metavar="SIZE", callback=_bytes, help="The largest file, such as 250KB or 1.5MiB."),
)

recipe_options = stacked(
    choice("scheme", "What becomes integer.  [default: int8]"),
    target_option("Where the model will run.  [default: litert]"),
    device_budgets,
    choice("io", "The type of inputs and outputs.  [default: float; integer for micro and ethos-u]", group=Group.PORTS),
    Group.PORTS.option(
        "--input-range", metavar="MIN,MAX", callback=_pair, help="The real values that integer inputs span."
    ),
    Group.PORTS.option(
        "--cut-at",
        multiple=True,
        metavar="TENSOR",
        callback=lambda _context, _parameter, names: names or None,
        help="End the model at this tensor's name or op's address. May be repeated.",
    ),
    Group.PORTS.option(
        "--split-outputs", is_flag=True, default=None, help="Make each part of a joined output an output of its own."
    ),
    Group.PRECISION.option("--integer-only", is_flag=True, default=None, help="Fail if any op would stay float."),
    choice("effort", "How much work goes into accuracy.  [default: balanced]"),
    task_option,
    Group.PRECISION.option(
        "--rescue/--no-rescue", default=None, help="Raise the regions that ruin a model.  [default: rescue]"
    ),
    choice("ranges", "How ranges are chosen.  [default: by measurement]", group=Group.PRECISION),
    choice("weight_bits", "Bits per weight.  [default: 8]", group=Group.PRECISION),
    Group.PRECISION.option("--block-size", type=int, metavar="N", help="One scale for every N weights."),
    Group.PRECISION.option("--per-tensor", is_flag=True, default=None, help="One scale for all of a layer's weights."),
    choice(
        "cache", "The type of a language model's caches.  [default: that of the activations]", group=Group.PRECISION
    ),
    Group.PRECISION.option(
        "--keep-float", multiple=True, metavar="PATTERN", help="An op type, or op names with * and ?."
    ),
    Group.FILES.option("--recipe", metavar="FILE", help="Settings and rules in TOML. Flags override it."),
    Group.FILES.option("--save-recipe", type=OUTPUT, metavar="FILE", help="Write the recipe that reproduces this run."),
    Group.VELA.option("--vela-accelerator", metavar="NAME", help="The NPU, for ethos-u.  [default: ethos-u55-128]"),
    Group.VELA.option("--vela-config", metavar="FILE.ini", help="Vela's configuration file, for ethos-u."),
    Group.VELA.option("--vela-system-config", metavar="NAME", help="A System_Config section of that file."),
    Group.VELA.option("--vela-memory-mode", metavar="NAME", help="A Memory_Mode section of that file."),
    runtime_python_option,
)
