"""Files that an NPU's compiler wrote for TFLite Micro, which hold a memory plan and the NPU's custom op."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from quantkit.formats.index_metadata import OFFLINE_PLAN
from quantkit.graph.memory import ram_bytes
from quantkit.graph.model import Model

# The plan starts with its version, a subgraph's number and a count. An offset for each tensor follows, or -1.
_PLAN_HEADER = 3


def planned_bytes(content: bytes, model: Model) -> int:
    """Where the last tensor ends in the memory plan of a file, whose graph this is."""
    plan = dict(model.metadata).get(OFFLINE_PLAN, b"")
    offsets = np.frombuffer(plan, "<i4")[_PLAN_HEADER:].tolist()
    root = schema.Model.GetRootAs(content)
    end = 0
    for number, subgraph in enumerate(model.subgraphs):
        for tensor in subgraph.tensors():
            if tensor.index is not None and tensor.index < len(offsets) and offsets[tensor.index] >= 0:
                end = max(end, offsets[tensor.index] + ram_bytes(tensor))
        offsets = offsets[root.Subgraphs(number).TensorsLength() :]
    return end


def with_idle_op(content: bytes, custom_code: str) -> bytes:
    """The file with FLOOR for a custom op. Micro can then load it, but it must not be run.

    FLOOR's kernel neither checks nor allocates anything at load. The tables are edited as they are, since exporting the
    graph would renumber the tensors that the plan refers to.
    """
    model = schema.ModelT.InitFromPackedBuf(content)
    for number, code in enumerate(model.operatorCodes):
        if code.customCode != custom_code.encode():
            continue
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.FLOOR
        code.customCode = None
        for subgraph in model.subgraphs:
            for op in subgraph.operators or ():
                if op.opcodeIndex == number:
                    op.customOptions = None
    builder = flatbuffers.Builder(len(content))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
