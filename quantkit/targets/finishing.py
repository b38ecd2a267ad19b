"""The last changes to a quantized model before it is written for its target."""

from quantkit.formats.index_metadata import dropped_metadata_notices
from quantkit.graph.in_place import copy_before_overwriting
from quantkit.graph.model import Model
from quantkit.ops.releases import stamp_min_runtime_version
from quantkit.passes.resizing import free_shapes
from quantkit.targets.missing import refuse_missing_ops
from quantkit.targets.target import Target


def finish_for_target(model: Model, target: Target) -> list[str]:
    """Apply the target's rewrites in place, and refuse a model that it still cannot load. Returns warnings."""
    warnings = target.legalize(model)
    if target.resizes:
        free_shapes(model)
    copy_before_overwriting(model)
    stamp_min_runtime_version(model)
    refuse_missing_ops(model, target)
    return [*dropped_metadata_notices(model), *warnings]
