"""The C header of a model: all that firmware needs to set up an interpreter, to check it and to read its outputs.

It compiles as C or C++ and includes none of Micro's headers. Users' names appear only inside string literals.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from quantkit.formats.c_arena import estimate_arena
from quantkit.formats.c_resolver import c_string, resolver_call
from quantkit.formats.c_self_test import Vectors, self_test_section
from quantkit.formats.exporter import ALIGNMENT
from quantkit.graph.codes import NUMPY_TYPES
from quantkit.graph.interface import entries_of
from quantkit.graph.model import Model
from quantkit.runtime.program import Entry, Port

# For each tensor type: its TfLiteType, which is numbered unlike the schema's, and the C type of one element.
_TYPES = {
    "float32": (1, "float"),
    "int32": (2, "int32_t"),
    "uint8": (3, "uint8_t"),
    "int64": (4, "int64_t"),
    "string": (5, "char"),
    "bool": (6, "uint8_t"),
    "int16": (7, "int16_t"),
    "complex64": (8, "float"),
    "int8": (9, "int8_t"),
    "float16": (10, "uint16_t"),
    "float64": (11, "double"),
    "complex128": (12, "double"),
    "uint64": (13, "uint64_t"),
    "uint32": (16, "uint32_t"),
    "uint16": (17, "uint16_t"),
}
_UNKNOWN_TYPE = (0, "uint8_t")
_DECLARATIONS = """\
#ifdef __cplusplus
extern "C" {{
#endif
extern const unsigned char {name}_data[];
extern const unsigned int {name}_size;
#ifdef __cplusplus
}}
#endif
"""
# As a template it needs no header of Micro's. The linkage is stated because C headers are often included
# inside extern "C", where a template is an error.
_REGISTER = """\
#ifdef __cplusplus
extern "C++" {{
/* Pass a tflite::MicroMutableOpResolver<{count}>. Returns kTfLiteOk, or the first error. */
template <typename Resolver>
auto {function}(Resolver& resolver) -> decltype({first_call}) {{
  decltype({first_call}) status = {{}};
{statements}  (void)resolver;
  return status;
}}
}}
#endif
"""
_CLASS_NAME = """\
/* The name of a class, in UTF-8. It is empty for a number that has none. */
static inline const char* {name}_class_name(int number) {{
  switch (number) {{
{cases}    default: return "";
  }}
}}
"""


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What the header says beyond what the file holds."""

    arena_bytes: int | None = None
    """What Micro used, if it ran."""
    compiled_arena_bytes: int | None = None
    """The same for the file that an accelerator's compiler makes of it."""
    is_arena_estimated: bool = False
    deployed_ops: Sequence[str] | None = None
    """The ops of the file that the device will run, which differ from the model's own if a compiler comes between."""
    class_names: Mapping[int, str] = field(default_factory=dict)
    self_test: Vectors | str = "none was made"
    """Or the reason why there is none."""


def array_declarations(name: str) -> str:
    return _DECLARATIONS.format(name=name)


def header_text(name: str, model: Model, findings: Findings) -> str:
    """`name` is a C identifier, which starts every symbol."""
    guard = f"{name.upper()}_DATA_H"
    sections = [f"#ifndef {guard}\n#define {guard}\n", "#include <stdint.h>\n", array_declarations(name)]
    sections.append("/* Inputs and outputs, in the interpreter's order. real = SCALE * (stored - ZERO_POINT). */\n")
    for number, entry in enumerate(entries_of(model)):
        sections += _entry_sections(f"{name}_signature_{number}" if number else name, entry)
    op_types = sorted({op.type for op in model.ops()})
    deployed_ops = list(findings.deployed_ops or op_types)
    sections.append(_arena_section(name, model, findings))
    sections.append(_variables_section(name, model))
    sections.append(_ops_section(name, op_types))
    if deployed_ops != op_types:
        sections.append("/* For the file that the accelerator's compiler makes of this model. */")
        sections.append(_ops_section(f"{name}_compiled", deployed_ops))
    if findings.compiled_arena_bytes:
        origin = "for the compiled file" + ", with Micro's own share ESTIMATED" * findings.is_arena_estimated
        sections.append(_arena_size(f"{name}_compiled", findings.compiled_arena_bytes, origin))
    sections.append(_classes_section(name, findings.class_names))
    sections.append(self_test_section(name, findings.self_test))
    return "\n".join([*sections, "#endif\n"])


def _defines(prefix: str, **values: object) -> str:
    return "".join(f"#define {prefix.upper()}_{key} {value}\n" for key, value in values.items())


def _entry_sections(prefix: str, entry: Entry) -> list[str]:
    sections = [_defines(prefix, INPUT_COUNT=len(entry.inputs), OUTPUT_COUNT=len(entry.outputs))]
    if entry.signature is not None:
        sections[0] += _defines(prefix, SIGNATURE=c_string(entry.signature))
    for side, ports in (("input", entry.inputs), ("output", entry.outputs)):
        sections += [_port_section(f"{prefix}_{side}_{position}", port) for position, port in enumerate(ports)]
    return sections


def _port_section(prefix: str, port: Port) -> str:
    type_code, c_type = _TYPES.get(port.dtype, _UNKNOWN_TYPE)
    elements = int(np.prod(port.shape, dtype=np.int64))
    # C has no empty initializer, so a scalar is given one axis.
    shape = ", ".join(map(str, port.shape or (1,)))
    values: dict[str, object] = {
        "NAME": c_string(port.name),
        "TYPE": f"{type_code} /* the TfLiteType of {port.dtype} */",
        "RANK": len(port.shape),
        "SHAPE": f"{{{shape}}}",
        "ELEMENTS": elements,
        # Nine digits give back the very same float.
        "SCALE": f"{port.scale or 1:.8e}f",
        "ZERO_POINT": f"({port.zero_point if port.scale else 0})",
    }
    if port.dtype in NUMPY_TYPES:
        values["BYTES"] = elements * np.dtype(port.dtype).itemsize
    return f"typedef {c_type} {prefix}_t;\n{_defines(prefix, **values)}"


def _arena_section(name: str, model: Model, findings: Findings) -> str:
    """Firmware may use this size for the array or for the compiled file, so it is enough for both."""
    origin = "as Micro's reference kernels used it on a 64-bit computer"
    if not findings.arena_bytes:
        origin = "ESTIMATED from the graph, since Micro was not run"
    own = findings.arena_bytes or estimate_arena(model)
    if (findings.compiled_arena_bytes or 0) > own:
        origin = "as the compiled file needs it"
    return _arena_size(name, max(own, findings.compiled_arena_bytes or 0), origin)


def _arena_size(prefix: str, arena_bytes: int, origin: str) -> str:
    # The interpreter aligns the arena that it is given, at a cost of up to one alignment.
    return (
        f"/* The tensor arena in bytes, {origin}.\n"
        "   A vendor's kernels may need more. Define it before this header to change it. */\n"
        f"#ifndef {prefix.upper()}_ARENA_SIZE\n{_defines(prefix, ARENA_SIZE=arena_bytes + ALIGNMENT)}#endif\n"
    )


def _variables_section(name: str, model: Model) -> str:
    handles = (op.options for op in model.ops() if op.kind == "VAR_HANDLE")
    variables = {(handle.get("container") or b"", handle.get("sharedName") or b"") for handle in handles}
    comment = "/* Unless this is 0, give the interpreter a tflite::MicroResourceVariables with room for so many. */\n"
    return comment + _defines(name, VARIABLE_COUNT=len(variables))


def _classes_section(name: str, names: Mapping[int, str]) -> str:
    text = _defines(name, CLASS_COUNT=max(names, default=-1) + 1)
    cases = "".join(f"    case {number}: return {c_string(names[number])};\n" for number in sorted(names))
    return text + _CLASS_NAME.format(name=name, cases=cases) * bool(names)


def _ops_section(prefix: str, op_types: Sequence[str]) -> str:
    calls = [call for call in map(resolver_call, op_types) if call]
    text = _defines(prefix, OP_COUNT=len(op_types))
    custom = [op_type for op_type in op_types if not resolver_call(op_type)]
    if custom:
        text += "/* The count includes these custom ops, which you must add with resolver.AddCustom. */\n"
        text += _defines(prefix, **{f"CUSTOM_OP_{number}": c_string(op) for number, op in enumerate(custom)})
    return text + _REGISTER.format(
        count=f"{prefix.upper()}_OP_COUNT",
        function=f"{prefix}_register_ops",
        first_call=calls[0] if calls else "0",
        statements="".join(f"  if (!status) status = {call};\n" for call in calls),
    )
