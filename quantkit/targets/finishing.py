"""The last changes to a quantized model before it is written for its target."""

from quantkit.errors import Notice
from quantkit.formats.index_metadata import dropped_metadata_notices
from quantkit.graph.functions import write_function
from quantkit.graph.in_place import copy_before_overwriting
from quantkit.graph.model import Model
from quantkit.graph.rewriting import apply_rules
from quantkit.ops.versions import stamp_versions
from quantkit.passes.dynamic_shapes import DYNAMIC_SHAPE_RULES
from quantkit.targets.missing import refuse_missing_ops
from quantkit.targets.target import Target


def finish_for_target(model: Model, target: Target) -> list[Notice]:
    """Apply the target's rewrites in place, and refuse a model that it still cannot load. Returns warnings."""
    apply_rules(model, [write_function])
    apply_rules(model, target.quantized_rules)
    if target.resizes:
        apply_rules(model, DYNAMIC_SHAPE_RULES)
    apply_rules(model, [copy_before_overwriting])
    stamp_versions(model)
    refuse_missing_ops(model, target)
    return [*dropped_metadata_notices(model), *target.warnings(model)]
