"""What the passes may be told."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from quantkit.graph.model import Op, Tensor
from quantkit.graph.rewriting import RewriteRule
from quantkit.runtime.runner import Runner


@dataclass(frozen=True, kw_only=True)
class PassSettings:
    integers: bool = True
    """Whether some activations will be quantized. If only weights are, the ops that have none stay as they are."""
    canonical: bool = True
    """Whether the graph is brought into one form, whichever converter wrote it. That includes fusing ops."""
    keep_composite: Callable[[Op], bool] = lambda composite: False
    """Chooses the composites that are not inlined."""
    keeps_weights: Callable[[Tensor], bool] = lambda weights: True
    """Chooses, among the weights that came quantized, those that keep their integers."""
    runner: Runner | None = None
    """Does the arithmetic on constants, and runs regions to see what they compute. Without one, both stay."""
    allows_replacing: Callable[[str, Collection[str]], bool] = lambda kind, replacements: True
    """Whether the target lets an op be written as these others for the sake of accuracy."""
    runs_natively: Callable[[str], bool] = lambda kind: True
    """Whether the target has this kind of op in the integer type that was asked for."""
    forbids_float: bool = False
    """Whether an op that stays float would be an error."""
    prefers_tables: bool = True
    """Whether a table of an activation's results suits the target better than a few more of its usual ops."""
    target_rules: Sequence[RewriteRule] = ()
    """The target's own rewrites, which come last."""
