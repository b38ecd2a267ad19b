"""Op versions, and which ops each target has at all."""

import json
import subprocess
import sys

import flatbuffers
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import quantkit
from quantkit.graph.codes import OP_CODES, RELU
from quantkit.ops.releases import FIRST_RELEASES, highest_version
from quantkit.ops.table import TABLE
from quantkit.targets.catalog import find_target
from quantkit.targets.micro_ops import MICRO_OPS
from tests.builder import Net, load, normal
from tests.runtimes import python_for

_LOADABLE = """
import json, sys
from tflite_runtime.interpreter import Interpreter
for line in sys.stdin:
    kind, version, content = json.loads(line)
    try:
        Interpreter(model_content=bytes.fromhex(content))
        print(kind, version)
    except ValueError:
        pass
"""
# Micro looks every op up before it prepares any, so a missing op placed last shows whether the first was found.
_FOUND_BY_MICRO = """
import json, sys
from tflite_micro import runtime
for line in sys.stdin:
    try:
        runtime.Interpreter.from_bytes(bytes.fromhex(json.loads(line)), arena_size=1 << 16)
    except RuntimeError:
        pass
"""


def declaring(*versions, used=False):
    """A file with these operator codes."""
    codes = [schema.OperatorCodeT(min(OP_CODES[kind], 127), None, v, OP_CODES[kind]) for kind, v in versions]
    ops = [schema.OperatorT(opcodeIndex=number, inputs=[0], outputs=[0]) for number in range(len(codes) * used)]
    graph = schema.SubGraphT(tensors=[schema.TensorT(shape=[1])], inputs=[0], outputs=[0], operators=ops)
    builder = flatbuffers.Builder()
    model = schema.ModelT(version=3, operatorCodes=codes, subgraphs=[graph], buffers=[schema.BufferT()])
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def ask(python, script, questions):
    text = "".join(json.dumps(question) + "\n" for question in questions)
    return subprocess.run(
        [python or sys.executable, "-c", script], input=text, capture_output=True, text=True, check=True
    )


def test_first_releases_say_which_versions_tflite_runtime_loads():
    highest = {
        kind: highest_version(kind, find_target("tflite-runtime").release) for kind in OP_CODES if kind != "CUSTOM"
    }
    tried = [(kind, version) for kind, last in highest.items() for version in (last, last + 1) if version]
    answer = ask(python_for("tflite-runtime"), _LOADABLE, [(*pair, declaring(pair).hex()) for pair in tried])
    assert set(answer.stdout.splitlines()) == {f"{kind} {last}" for kind, last in highest.items() if last}


def test_micro_has_the_ops_listed_for_it():
    kinds = OP_CODES.keys() - {"CUSTOM", "VAR_HANDLE"}  # These need options even to be looked up.
    files = [declaring((kind, 1), ("WHERE", 1), used=True).hex() for kind in kinds]
    said = ask(python_for("micro"), _FOUND_BY_MICRO, files).stderr
    assert {kind for kind in kinds if f"opcode '{kind}'" not in said} == MICRO_OPS - {"VAR_HANDLE"}


def test_every_version_that_the_table_writes_has_a_release_and_loads():
    for kind, row in TABLE.items():
        forms = row.weights.forms.values() if row.weights else ()
        supports = [row.int8, row.int16, *(s for form in forms for s in (form.channel, form.tensor, form.block))]
        if kind == "UNIDIRECTIONAL_SEQUENCE_LSTM":
            supports.remove(row.int16)  # Only Micro runs that form, and Micro has no releases.
        if not row.written_as:  # Such a version is that of the op that it becomes.
            version = max(support.version for support in supports)
            assert version <= len(FIRST_RELEASES[kind].split()), kind
            Interpreter(model_content=declaring((kind, version)))


def dense(net):
    return net.dense(net.input((1, 32)), 8)


def dense_of_rank_3(net):
    return net.dense(net.input((1, 2, 32)), 8)


def grouped(net):
    return net.conv(net.input((1, 4, 4, 8)), weights=net.normal(4, 1, 1, 4))


def transposed(net):
    x, shape, options = net.input((1, 2, 2, 4)), (1, 2, 2, 3), {"strideH": 1, "strideW": 1}
    return net("TRANSPOSE_CONV", shape, net.normal(3, 1, 1, 4), x, shape=shape, fusedActivationFunction=RELU, **options)


@pytest.mark.parametrize(
    ("build", "options", "version", "release"),
    [
        (dense, {}, 4, "1.14.0"),
        (dense, {"scheme": "int16"}, 7, "2.3.0"),
        (dense, {"scheme": "float16"}, 1, "1.15.0"),
        (dense, {"scheme": "weight-only"}, 1, "2.7.0"),
        (dense, {"scheme": "dynamic"}, 12, "2.17.0"),
        (dense, {"scheme": "dynamic", "per_tensor": True}, 9, "2.3.0"),
        (dense, {"weight_bits": 4}, 10, "2.11.0"),
        (dense, {"weight_bits": 2}, 14, "2.21.0"),
        (dense_of_rank_3, {}, 5, "2.0.0"),
        (dense_of_rank_3, {"scheme": "int16"}, 11, "2.15.0"),
        (grouped, {}, 6, "2.9.0"),
        (transposed, {}, 4, "2.13.0"),
    ],
)
def test_versions_are_the_lowest_that_are_right(build, options, version, release):
    net = Net()
    output = build(net)
    net.ops[-1].version = len(FIRST_RELEASES[net.ops[-1].kind].split())  # An overstated version is not inherited.
    result = quantkit.quantize(net.build(output), normal(8, *net.inputs[0].shape), effort="fast", **options)
    model = load(result.to_bytes())
    assert [op.version for op in model.ops() if op.kind == net.ops[-1].kind] == [version]
    assert dict(model.metadata)["min_runtime_version"].rstrip(b"\0").decode() == release
