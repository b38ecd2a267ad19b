"""The flags that name samples and say how to prepare them."""

import csv
import functools
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import click

from quantkit.cli.help import Group
from quantkit.data.options import DECIMAL_MARKS, PRESETS, RESIZE_MODES, YOLO_MISSING, YOLO_POINTS, Arguments, Samples
from quantkit.spelling import flag

SOURCE_FORM = "[SIGNATURE/][INPUT=]PATH"


def _numbers(_context: click.Context, _parameter: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    """Numbers with commas or spaces between them, perhaps in brackets as they were copied from Python."""
    if text is None:
        return None
    try:
        return tuple(float(part) for part in text.strip("[]()").replace(",", " ").split())
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a number, or numbers with commas between them.") from None


def _names(_context: click.Context, _parameter: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...] | None:
    """Names with commas between them, from a flag that may be repeated. A name with a comma in it is quoted."""
    try:
        return tuple(name for row in csv.reader(texts, skipinitialspace=True) for name in row) if texts else None
    except csv.Error:
        raise click.BadParameter("write the names on one line, with commas between them.") from None


_OPTIONS = (
    click.option(
        "--data",
        multiple=True,
        metavar=SOURCE_FORM,
        help="Samples: a folder of photos, audio or arrays, a list of paths, a YOLO data.yaml, a CSV, .npy or .npz "
        "file, or file.py:function. Repeat it for each input or signature. INPUT=NUMBER sets an input for all samples.",
    ),
    Group.SAMPLES.option(
        "--labels",
        metavar="PATH",
        help="A CSV of file and label or transcript, a .npy with one label per sample, a COCO JSON file, or a "
        "folder of YOLO text files or PNG masks.",
    ),
    Group.SAMPLES.option(
        "--class-names", metavar="FILE", help="Class names in the order of the output: one per line, or a data.yaml."
    ),
    Group.SAMPLES.option(
        "--yolo-missing",
        type=click.Choice(YOLO_MISSING),
        help="Whether a photo without a YOLO file has no objects, or is left out.  [default: empty, if they are few]",
    ),
    Group.SAMPLES.option(
        "--yolo-points", type=click.Choice(YOLO_POINTS), help="What long lines of YOLO files hold, if it is unclear."
    ),
    Group.TABLES.option(
        "--label-column", metavar="COLUMN", help="A table's column of labels: a name, or a number from 1."
    ),
    Group.TABLES.option(
        "--columns", multiple=True, metavar="A,B", callback=_names, help="A table's columns, in the model's order."
    ),
    Group.TABLES.option(
        "--drop-columns", multiple=True, metavar="A,B", callback=_names, help="A table's columns to leave out."
    ),
    Group.TABLES.option(
        "--header/--no-header", default=None, help="Whether a table's first row of numbers is a header."
    ),
    Group.TABLES.option(
        "--decimal", type=click.Choice(DECIMAL_MARKS), help="A table's decimal mark, if it is unclear."
    ),
    Group.PHOTOS.option("--normalize", type=click.Choice(list(PRESETS)), help="A usual mean and std for photos."),
    Group.PHOTOS.option(
        "--mean", metavar="M[,M,M]", callback=_numbers, help="Subtract this; photos run from 0 to 255."
    ),
    Group.PHOTOS.option("--std", metavar="S[,S,S]", callback=_numbers, help="Then divide by this."),
    Group.PHOTOS.option(
        "--resize",
        type=click.Choice(RESIZE_MODES),
        help="How photos get the input's size.  [default: the model's, or stretch]",
    ),
    Group.PHOTOS.option(
        "--pad-value",
        type=int,
        metavar="0..255",
        help="The grey that a letterbox pads with.  [default: the model's, or 0]",
    ),
    Group.PHOTOS.option(
        "--antialias/--no-antialias",
        default=None,
        help="Smooth photos as they shrink, like Pillow, or not, like TensorFlow and OpenCV.  "
        "[default: the model's, or antialias]",
    ),
    Group.PHOTOS.option("--bgr", is_flag=True, default=None, help="The model takes blue first."),
    Group.AUDIO_AND_TEXT.option("--sample-rate", type=int, metavar="HZ", help="The rate of the model's audio."),
    Group.AUDIO_AND_TEXT.option(
        "--features",
        metavar="KIND[:SETTINGS]",
        help="What recordings are turned into: whisper, standardized, or log-mel or mfcc with settings, as in "
        "log-mel:window=400,hop=160,bands=40.  [default: whisper for an input of its shape]",
    ),
)


def sample_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags, and hands the command one argument for them all: `data`, a Samples or None."""

    @functools.wraps(command)
    def with_data(*args: Any, data: tuple[str, ...], **others: Any) -> Any:
        options = {field.name: others.pop(field.name) for field in fields(Samples) if field.name != "source"}
        given = [name for name, value in options.items() if value is not None]
        if given and not data:
            raise click.UsageError(f"{flag(given[0])} describes samples. Give them with --data.")
        return command(*args, data=Samples(Arguments(data), **options) if data else None, **others)

    decorated: Callable[..., Any] = with_data
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def prepared_like(data: Samples | None, texts: Sequence[str], labels: str | None = None) -> Samples | None:
    """The samples of a second repeated flag, with the same preprocessing and class names but labels of their own."""
    if not texts:
        return None
    return replace(data or Samples(None), source=Arguments(tuple(texts)), labels=labels)
