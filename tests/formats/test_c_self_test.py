"""The header's self-test and class names, compiled and run against an interpreter outside quantkit's workers."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit.cli.main import run
from quantkit.formats.exporter import model_bytes
from quantkit.graph.lookup_tables import decoding
from quantkit.results.firmware import Firmware
from quantkit.targets.deployment import Deployment
from tests.builder import Net, interpreter, load, normal, quantization, reshape
from tests.formats.compiling import compile_and_run
from tests.networks import cnn, embedding, quantize
from tests.runtimes import python_for

NAMES = ['a"b\\ */ ??/ é1\n#error', "%s\\", "??)"]
# Its interpreter sends each call's inputs to the test, which answers with the outputs.
_FIRMWARE = """
#include <cstdio>
#include <vector>
#include "m.h"
struct Tensor {
  explicit Tensor(size_t size) : bytes(size) { data.data = new char[size]; }
  union { void* data; } data;
  size_t bytes;
};
struct Interpreter {
  std::vector<Tensor> inputs{INPUTS}, outputs{OUTPUTS};
  Tensor* input(size_t number) { return &inputs[number]; }
  Tensor* output(size_t number) { return &outputs[number]; }
  int Invoke() {
    for (auto& tensor : inputs) std::fwrite(tensor.data.data, 1, tensor.bytes, stdout);
    std::fflush(stdout);
    for (auto& tensor : outputs)
      if (!std::fread(tensor.data.data, tensor.bytes, 1, stdin)) return 1;
    return 0;
  }
};
int main(int count, char**) { Interpreter interpreter; return m_self_test(interpreter, count > 1); }
"""


class Board:
    """The compiled self-test of some content."""

    def __init__(self, folder, content, runtime="litert"):
        self.folder = folder
        self.content = content
        self.written = Firmware(jobs=1).write(content, folder / "m.cc", Deployment(verified_on=runtime))
        self.test = self.written.self_test
        assert self.test, self.written.self_test_skipped
        graph = load(content).subgraphs[0]
        program = _FIRMWARE
        for side, tensors in (("INPUT", graph.inputs), ("OUTPUT", graph.outputs)):
            program = program.replace(f"{side}S", ", ".join(f"Tensor(M_{side}_{n}_BYTES)" for n in range(len(tensors))))
        (folder / "firmware.cc").write_text(program)
        compile_and_run(folder, "-std=c++11", "firmware.cc", runs=False)
        self.inputs = []

    def result(self, content=None, xnnpack=False, exact=False, change=lambda outputs: outputs):
        """What the self-test returns if LiteRT runs this content, and the outputs are then changed."""
        runtime = interpreter(content or self.content, xnnpack)
        command = [self.folder / "main", *["exact"] * exact]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as firmware:
            for _ in range(self.test.calls):
                self.inputs = []
                for port in runtime.get_input_details():
                    raw = firmware.stdout.read(np.prod(port["shape"]) * np.dtype(port["dtype"]).itemsize)
                    self.inputs.append(np.frombuffer(raw, port["dtype"]).reshape(port["shape"]))
                    runtime.set_tensor(port["index"], self.inputs[-1])
                runtime.invoke()
                outputs = change([runtime.get_tensor(port["index"]) for port in runtime.get_output_details()])
                firmware.stdin.write(b"".join(output.tobytes() for output in outputs))
                firmware.stdin.flush()
        return firmware.returncode


def with_shifted_weights(content, number):
    """As a kernel that is off by one would read them."""
    model = load(content)
    weights = [tensor for tensor in model.subgraphs[0].tensors() if tensor.data is not None and tensor.size > 64]
    weights[number].data = np.roll(weights[number].data, 1)
    return model_bytes(model)


@pytest.mark.parametrize("options", [{"io": "int8"}, {"scheme": "int16", "io": "int16"}, {"io": "float"}])
def test_it_passes_on_other_kernels_and_fails_on_wrong_ones(tmp_path, options):
    board = Board(tmp_path, quantize(cnn, jobs=1, **options).to_bytes())
    assert board.test.faults_noticed == board.test.faults_planted == 8
    assert board.result(exact=True) == board.result(xnnpack=True) == 0
    assert [board.result(with_shifted_weights(board.content, layer)) for layer in range(5)] == [1] * 5
    assert "LiteRT's, since Micro was NOT RUN" in (tmp_path / "m.h").read_text()


def test_a_softmax_that_full_inputs_saturate_gets_a_smaller_one(tmp_path):
    net = Net()
    logits = net.dense(net.input((1, 64)), weights=net.normal(4, 64, scale=2))
    model = net.build(net("SOFTMAX", logits, beta=1.0))
    board = Board(tmp_path, quantization(model, normal(8, 64), io="int8").to_bytes())
    seen = []
    assert board.result(change=lambda outputs: seen.extend(outputs) or outputs) == 0
    assert seen[0].max() < 127 and board.result(with_shifted_weights(board.content, 0)) == 1


def test_the_limits_on_each_value_on_their_sum_and_for_exact(tmp_path):
    net = Net()
    x = net.conv(net.input((1, 32, 32, 3)), 4)
    board = Board(tmp_path, quantization(net.build(x), normal(4, 32, 32, 3), io="int8").to_bytes())
    (tolerance,) = board.test.tolerances

    def moved(steps, where):
        def change(outputs):
            flat = outputs[0].reshape(-1)
            flat[where] -= (np.where(flat[where] > 0, 1, -1) * int(steps)).astype(np.int8)
            return outputs

        return change

    first, last_channel = slice(1), slice(3, None, 4)
    assert board.result(change=moved(tolerance, first)) == 0
    assert board.result(change=moved(tolerance + 1, first)) == board.result(change=moved(1, first), exact=True) == 1
    assert board.result(change=moved(tolerance, slice(None))) == 1
    # Only some values of a large output are kept, and those must come from every channel.
    assert "expected[1024]" in (tmp_path / "m.h").read_text()
    assert board.result(change=moved(tolerance + 1, last_channel)) == 1


def test_ids_stay_in_their_table_and_a_nan_fails(tmp_path):
    board = Board(tmp_path, quantize(embedding, jobs=1).to_bytes())
    assert board.result() == 0 and 1 < board.inputs[0].max() < 200 and board.inputs[0].min() >= 0
    assert board.result(change=lambda outputs: [outputs[0] * np.float32("nan")]) == 1


@pytest.mark.slow
def test_several_ports_state_and_choices(tmp_path):
    net = Net()
    x, gain = net.input((1, 32)), net.input((1, 1))
    net.initialize(memory=normal(1, 8))
    hidden = net("TANH", net("ADD", net("MUL", net.dense(x, 8), gain), net.read("memory", (1, 8))))
    net.assign("memory", hidden)
    scores = reshape(net, net.dense(hidden, 96), 24, 4)
    best = net("ARG_MAX", scores, 1, shape=(24,), dtype="int32", outputType=2)
    board = Board(tmp_path, net.build(hidden, best, net("GATHER", net.normal(4, 2), best, shape=(24, 2))))
    assert board.test.calls > 1 and board.test.tolerances[1:] == (0, None)
    assert board.result(xnnpack=True) == 0
    assert board.result(change=lambda outputs: [outputs[0], 3 - outputs[1], outputs[2]]) == 1
    assert board.result(change=lambda outputs: [-outputs[0], 3 - outputs[1], outputs[2]]) == 2


@pytest.mark.slow
def test_micro_gives_the_expected_outputs_from_the_file_alone(tmp_path):
    python_for("micro")
    result = quantize(cnn, target="micro", jobs=1)
    written = result.save_c_array(tmp_path / "m.cc")
    header = Path(written.header).read_text()
    assert written.self_test.expected_from == "micro"
    # This one has seen only the file.
    board = Board(tmp_path, result.to_bytes(), "micro")
    assert Path(written.header).read_text().partition("The self-test.")[2] == header.partition("The self-test.")[2]
    assert board.result(xnnpack=True) == 0


@pytest.mark.slow
def test_weights_that_only_micro_expands_are_tested_too(tmp_path):
    python_for("micro")
    plain = quantize(classifier, target="micro", jobs=1).to_bytes()
    model = load(plain)
    (layer,) = model.subgraphs[0].ops
    expansion = decoding(layer.input(1), "table")
    layer.inputs[1] = expansion.output
    model.subgraphs[0].ops.insert(0, expansion)
    board = Board(tmp_path, model_bytes(model), "micro")
    assert board.test.faults_noticed == 8 and board.result(plain) == 0


def constant_output(net):
    return net("MUL", net.dense(net.input((1, 8)), 4), 0.0)


@pytest.mark.parametrize(
    ("build", "verified_on", "reason"),
    [
        (constant_output, "litert", "damaged weights"),
        (constant_output, None, "no runtime"),
        (lambda net: net("TANH", net.input((1, 4))), "litert", "no weights"),
        (lambda net: net("LOG", constant_output(net)), "litert", "not finite"),
        (lambda net: net("CAST", net.input((1, 4), dtype="float16"), shape=(1, 4)), "litert", "float16"),
    ],
)
def test_the_header_and_the_result_say_why_there_is_none(tmp_path, build, verified_on, reason):
    net = Net()
    written = Firmware(jobs=1).write(net.build(build(net)), tmp_path / "m.cc", Deployment(verified_on=verified_on))
    assert written.self_test is None and reason in written.self_test_skipped
    header = Path(written.header).read_text()
    assert "#define M_HAS_SELF_TEST 0" in header and written.self_test_skipped in header


_IN_C = """
#include <stdio.h>
#include "m.h"
int main(void) {
  m_input_0_t input[M_INPUT_0_ELEMENTS];
  m_output_0_t output[M_OUTPUT_0_ELEMENTS] = {0};
  m_self_test_fill(0, 0, input);
  for (int number = -1; number <= M_CLASS_COUNT; ++number) printf("%s|", m_class_name(number));
  return !m_self_test_compare(0, output, 0);
}
"""


def classifier():
    net = Net()
    return net.build(net.dense(net.input((1, 16)), len(NAMES))), normal(16, 16)


def test_class_names_stay_text_in_c_and_unused_functions_take_no_flash(tmp_path):
    model, samples = classifier()
    result = quantize((model, quantkit.Samples(samples, class_names=NAMES)), jobs=1)
    assert result.save_c_array(tmp_path / "m.c").class_names == 3
    (tmp_path / "main.c").write_text(_IN_C)
    assert compile_and_run(tmp_path, "-x", "c", "-std=c99", "main.c").decode().split("|") == ["", *NAMES, "", ""]
    assert b"#error" in (tmp_path / "main").read_bytes()
    (tmp_path / "main.c").write_text('#include "m.h"\nint main(void) { return 0; }\n')
    compile_and_run(tmp_path, "-Os", "-x", "c", "main.c")
    assert not any(word in (tmp_path / "main").read_bytes() for word in (b"#error", b"expected"))


def test_the_summary_and_the_json_tell_of_both(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, samples = classifier()
    Path("model.tflite").write_bytes(model)
    np.save("x.npy", samples)
    command = "quantize model.tflite --data x.npy --class-names names.txt -o out.tflite --effort fast --c-array m.cc"
    Path("names.txt").write_text("yes\nno\n")
    assert run(command.split()) == 0
    printed = capsys.readouterr().out
    assert "NO CLASS NAMES: there are 2 names for 3 scores" in printed and "noticed 8 of 8 faults" in printed
    assert "#define M_CLASS_COUNT 0" in Path("m.h").read_text()
    Path("names.txt").write_text("yes\nno\nother\n")
    assert run([*command.split(), "--json"]) == 0
    written = json.loads(capsys.readouterr().out)["c_array"]
    assert (written["header"], written["class_names"], written["self_test"]["expected_from"]) == ("m.h", 3, "litert")
