"""The context of a reader: the model, and the options of one source."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from quantkit.data.class_lists import own_class_names, read_classes
from quantkit.data.class_lookup import Classes
from quantkit.data.data_yaml import DataSet, Split
from quantkit.data.input_order import supplied
from quantkit.data.model_hints import InputHints, input_hints
from quantkit.data.options import Samples
from quantkit.data.signatures import which_signature
from quantkit.errors import QuantkitError, Warn, listed
from quantkit.runtime.program import Entry, Port, Program


@dataclass(frozen=True)
class Reading:
    """The context of one source. Parts of a source get copies with their own options."""

    options: Samples
    program: Program
    files: ExitStack
    """Closed once the samples have been read."""
    warn: Warn
    number: int | None
    """The entry point, or None if each record says so itself."""
    input: str | None = None
    """The input, if the source is for only one of several."""
    constants: tuple[float, ...] = ()
    """The values of the other inputs that are the same in every sample."""
    annotated: bool = True
    """Whether boxes and masks are wanted. If not, labels of those kinds are never opened."""
    transcribed: bool = False
    """Whether a label is the text that the model should write, and not a class."""
    split: Split = "train"
    """The part to read of a data set that has several."""
    data_set: DataSet | None = None
    """If the source is one."""
    note: Callable[[str], None] = lambda text: None
    """Takes a sentence for the summary, on what was taken from the model or the data set."""

    def of(self, part: Any, **changes: Any) -> "Reading":
        """The context of a part of this source, or of what it turned out to stand for."""
        return replace(self, options=self.options.around(part), **changes)

    @property
    def entry(self) -> Entry:
        """The entry point that the source is for."""
        if self.number is None:
            raise which_signature(self.program)
        return self.program.entries[self.number]

    @property
    def position(self) -> int:
        """The input that a source of single arrays is for."""
        inputs = self.entry.inputs
        by_name = [position for position, port in enumerate(inputs) if self.input == port.name]
        by_tensor_name = [position for position, port in enumerate(inputs) if self.input == port.tensor_name]
        positions = by_name or by_tensor_name or supplied(self.entry)
        if len(positions) != 1:
            raise QuantkitError(
                f"The model has the inputs {listed(port.name for port in inputs)}. Say which one each source is "
                "for: --data INPUT=PATH. A setting such as a sample rate can be "
                "given as --data INPUT=NUMBER."
            )
        return positions[0]

    @property
    def port(self) -> Port:
        """The input that a source of single arrays is for."""
        return self.entry.inputs[self.position]

    @property
    def hints(self) -> InputHints:
        """What the model's metadata says about that input."""
        return input_hints(self.program, self.entry, self.position)

    @property
    def is_classifier(self) -> bool:
        """Whether the model has a single output, which is one row of scores for each sample."""
        outputs = self.program.entries[self.number or 0].outputs
        return len(outputs) == 1 and sum(size > 1 for size in outputs[0].shape[1:]) < 2

    def classes(self) -> Classes:
        """The user's class names, or else the model's own, or else the data set's."""
        own = own_class_names(self.program, self.program.entries[self.number or 0])
        if self.data_set and not own:
            own = self.data_set.names
        return read_classes(self.options.class_names, own, self.warn)
