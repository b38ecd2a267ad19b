"""Changes constants alike in every signature that holds their values."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from quantkit.analysis.sharing import originals
from quantkit.graph.model import Model, Op, Tensor
from quantkit.graph.pages import Spill, release_pages
from quantkit.kernels import Array
from quantkit.results.model import Skipped


class Turned(NamedTuple):
    """A float model that computes the same in another basis."""

    model: Model
    added: list[str]
    """The keys of its new layers."""
    skipped: list[Skipped]
    """What could not be turned."""


class Reweighting:
    """Collects changes to the constants of a copy of one signature, which are known by their keys."""

    def __init__(self, model: Model, step: list[Op]) -> None:
        """`step` are that signature's ops."""
        self.model = model.copy()
        self._original = originals(self.model)
        self._by_key = {tensor.key: original for tensor, original in self._original.items()}
        self._uses: dict[Tensor | None, int] = defaultdict(int)
        for tensor in (tensor for op in step for tensor in op.operands):
            self._uses[self._by_key.get(tensor.key)] += 1
        self._changes: dict[Tensor, list[Callable[[Array], Array]]] = defaultdict(list)

    def can_change(self, constant: Tensor) -> bool:
        """Whether it is float and serves one op. One that repeats a single value is not found in other signatures."""
        original = self._by_key.get(constant.key)
        if original is None or self._uses[original] > 1:
            return False
        values = original.values.reshape(-1)
        return bool(values[0] != values[-1] or values.min() < values.max())

    def change(self, constant: Tensor, function: Callable[[Array], Array]) -> None:
        """The function must return a new array."""
        self._changes[self._by_key[constant.key]].append(function)

    def is_changed(self, constant: Tensor) -> bool:
        """For a constant of `model`."""
        return self._original.get(constant) in self._changes

    def apply(self) -> Model:
        """The copy, with its new values in mapped files if they are many."""
        with closing(Spill()) as spill:
            for original, functions in self._changes.items():
                old = original.values
                for function in functions:
                    original.data = function(original.values)
                spill.take(original)
                release_pages(old)
        for tensor, original in self._original.items():
            if original in self._changes:
                tensor.data = original.values.reshape(tensor.shape)
        return self.model
