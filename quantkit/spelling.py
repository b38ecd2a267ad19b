"""Messages are written with the command line's flags. This spells them as arguments for those who use Python."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

SWITCHES = "antialias bgr header integer-only layers per-tensor progress report-samples rescue split-outputs"
OF_SAMPLES = """
    antialias bgr class-names columns decimal drop-columns features header label-column labels mean normalize pad-value
    resize sample-rate std yolo-missing yolo-points
"""
OF_VERBS = """
    block-size box-layout cache cut-at data effort explorer feedback input-range io jobs keep-float language max-drop
    max-kl max-ram max-size member metric min-sqnr prompt ranges recipe report runtime runtime-python samples scheme
    seed state stats target time-limit task timeout tokenizer validation vela-accelerator vela-config
    vela-memory-mode vela-system-config weight-bits
"""
_FLAGS = "|".join(sorted(f"{SWITCHES} {OF_SAMPLES} {OF_VERBS}".split(), key=len, reverse=True))
_CHOICES = """
    balanced best caffe cer classes clip cosine detections dynamic embedding empty ethos-u fast float gpu imagenet iou
    keypoints letterbox litert mae map mask_map masks mediatek-npu micro mixed oks_map outlines qualcomm-npu
    ranking recall rmse signal tflite-runtime tokens transcript unlabelled weight-only wer whisper
"""
# The word after a flag is its value if it is a choice, has a digit or starts with a capital. Any other is prose.
_VALUE = rf"(?:{'|'.join(_CHOICES.split())})(?![\w-])|[a-z-]*\d(?:[\w.,-]*\w)?|[A-Z](?:[\w./=]*\w)?"
_FLAG = re.compile(rf"(?<![\w/-])--(?P<no>no-)?(?P<name>{_FLAGS})(?![\w-])(?P<rest> (?P<value>{_VALUE}))?")
_CODE = re.compile(r"`(?:quantkit (?P<verb>\w+) ?)?(?P<flags>(?:--[^`]*)?)`")
_NUMBERS = re.compile(r"-?\d+(\.\d+)?(e[+-]?\d+)?(,-?\d+(\.\d+)?)*")

_on_command_line = False


@contextmanager
def as_flags() -> Iterator[None]:
    """Leave messages as they are written, in every thread."""
    global _on_command_line
    before, _on_command_line = _on_command_line, True
    try:
        yield
    finally:
        _on_command_line = before


def flag(argument: str) -> str:
    return f"--{argument.replace('_', '-')}"


def spelled(text: str) -> str:
    """The text as the user should read it. In Python, --scheme int16 becomes `scheme="int16"`."""
    if _on_command_line:
        return text
    return _FLAG.sub(_in_prose, _CODE.sub(_code, text)).replace(")` `Samples(", ", ")


def _code(found: re.Match[str]) -> str:
    """A command or a flag in backquotes, where whatever follows a flag is its value."""
    flags = [part.split(maxsplit=1) for part in found["flags"].split("--")[1:]]
    arguments = ", ".join(_argument(*parts) for parts in flags)
    return f"`quantkit.{found['verb']}({arguments})`" if found["verb"] else f"`{arguments}`"


def _in_prose(found: re.Match[str]) -> str:
    name = (found["no"] or "") + found["name"]
    if found["name"] in SWITCHES.split():
        return f"`{_argument(name)}`{found['rest'] or ''}"
    return f"`{_argument(name, found['value'] or '')}`"


def _argument(option: str, text: str = "") -> str:
    name = option.removeprefix("no-")
    text = text.strip()
    if name in SWITCHES.split():
        value = str(name == option)
    elif _NUMBERS.fullmatch(text):
        value = f"({text})" if "," in text else text
    elif "=" in text:
        value = '{{"{}": {}}}'.format(*text.replace("/=", "=").split("=", 1))
    else:
        value = f'"{text}"' if text else "..."
    argument = f"{name.replace('-', '_')}={value}"
    return f"Samples({argument})" if name in OF_SAMPLES.split() else argument
