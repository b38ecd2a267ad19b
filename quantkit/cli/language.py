"""What the terminal shows of language models and bundles."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import click

from quantkit.cli.terminal import show
from quantkit.results.comparison import Comparison, Continuation
from quantkit.results.model import Inspection, QuantizedModel

_Result = TypeVar("_Result", Comparison, Inspection, QuantizedModel)

member_option = click.option(
    "--member", multiple=True, metavar="NAME", help="Work on this model of a bundle. May be repeated.  [default: all]"
)
tokenizer_option = click.option(
    "--tokenizer",
    metavar="FILE",
    help="A tokenizer.json or SentencePiece model, to read text as samples.  [default: the bundle's]",
)


def show_continuations(continuations: Sequence[Continuation]) -> None:
    for continuation in continuations:
        show(f"After {continuation.prompt!r}:")
        if continuation.float_text is not None:
            show(f"  float      {continuation.float_text!r}")
        show(f"  quantized  {continuation.quantized_text!r}")


def each_member(result: _Result) -> Iterator[_Result]:
    """The result for each model of a bundle, after a line with its name. Any other result comes alone."""
    if not result.members:
        yield result
    for name, member in result.members.items():
        show(f"== {name} ==")
        yield member
        show()
