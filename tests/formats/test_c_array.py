import re
import shutil
from pathlib import Path

import pytest

from quantkit import QuantkitError
from quantkit.formats.c_arena import estimate_arena
from quantkit.formats.c_array import c_paths, check_c_array, write_c_array
from quantkit.formats.c_header import Findings
from quantkit.formats.c_resolver import resolver_lines
from tests.builder import Net, kinds, load, normal, quantized
from tests.formats.compiling import compile_and_run
from tests.networks import cnn, quantize
from tests.runtimes import python_for

HOSTILE_NAME = 'a"b\\ */ ??/ é1\n#error'
_MAIN = """
#include <stdint.h>
#include <stdio.h>
#include "copy.h"
#include "copy.h"
static const int shape[NAME_INPUT_0_RANK] = NAME_INPUT_0_SHAPE;
int main(void) { return fwrite(name_data, 1, name_size, stdout) != name_size || (uintptr_t)name_data % 16 || !*shape; }
"""
_FIRMWARE = """
#include <cstdio>
extern "C" {
#include "kws.h"
}
enum Status { kOk, kError };
template <unsigned Room> struct Resolver {
  unsigned count = 0;
  Status add(const char* op) { std::printf("%s ", op); return ++count <= Room ? kOk : kError; }
  Status AddFullyConnected() { return add("dense"); }
  Status AddLogistic() { return add("logistic"); }
};
static unsigned char arena[KWS_ARENA_SIZE];
static kws_input_0_t input[KWS_INPUT_0_ELEMENTS];
constexpr int shape[KWS_INPUT_0_RANK] = KWS_INPUT_0_SHAPE;
static_assert(sizeof(input) == KWS_INPUT_0_BYTES && shape[0] == 2 && shape[1] == 6, "");
static_assert(KWS_INPUT_COUNT == 1 && KWS_OUTPUT_COUNT == 2 && KWS_OUTPUT_1_ELEMENTS == 6, "");
static_assert(KWS_INPUT_0_TYPE == 9 && kws_output_1_t(-1) < 0, "");
int main() {
  Resolver<KWS_OP_COUNT> resolver;
  Resolver<0> full;
  if (kws_register_ops(resolver) != kOk || kws_register_ops(full) != kError) return 1;
  std::printf("\\n%zu %a %d %a %d\\n%s", sizeof(arena), KWS_INPUT_0_SCALE, KWS_INPUT_0_ZERO_POINT,
              KWS_OUTPUT_1_SCALE, 0-KWS_OUTPUT_1_ZERO_POINT, KWS_INPUT_0_NAME);
}
"""
# As release 0.1.0 wrote it.
_OLD_HEADER = "/* A TFLite model, written by quantkit. */\n#ifndef KWS_DATA_H\n#define KWS_DATA_H\n\n#endif\n"


@pytest.fixture(scope="module")
def content():
    net = Net()
    hidden = net.dense(net.input((2, 6), HOSTILE_NAME), 3)
    return quantized(net.build(hidden, net("LOGISTIC", hidden)), normal(8, 2, 6) + 1, io="int8")


@pytest.mark.parametrize(
    ("file", "name", "source_language", "main_language"),
    [("kws.c", "kws", "c", "c++"), ('2 "é" * model.v1.cc', "model_2_model_v1", "c++", "c")],
)
def test_array_compiles_and_holds_the_bytes(tmp_path, content, file, name, source_language, main_language):
    write_c_array(content, tmp_path / file, Findings())
    shutil.copy((tmp_path / file).with_suffix(".h"), tmp_path / "copy.h")
    (tmp_path / "program").write_text(_MAIN.replace("NAME", name.upper()).replace("name", name))
    assert compile_and_run(tmp_path, "-x", source_language, file, "-x", main_language, "program") == content


def test_firmware_needs_only_the_header(tmp_path, content):
    write_c_array(content, tmp_path / "kws.cc", Findings(arena_bytes=1000))
    (tmp_path / "firmware.cc").write_text(_FIRMWARE)
    calls, figures, name = compile_and_run(tmp_path, "-std=c++11", "firmware.cc").decode().split("\n", 2)
    assert calls.split() == ["dense", "logistic", "dense"]
    assert name == HOSTILE_NAME
    arena, input_scale, input_zero, output_scale, negated_output_zero = figures.split()
    affine = load(content).subgraphs[0].inputs[0].affine
    assert (float.fromhex(input_scale), int(input_zero)) == (affine.scale, affine.zero_point)
    assert (int(arena), float.fromhex(output_scale), int(negated_output_zero)) == (1016, 1 / 256, 128)


def test_header_of_a_scalar_a_custom_op_and_a_compiled_file_compiles(tmp_path):
    net = Net()
    output = net("CUSTOM", net.input(()))
    net.ops[-1].custom_code = HOSTILE_NAME
    write_c_array(net.build(output), tmp_path / "m.cc", Findings(deployed_ops=["ethos-u"]))
    program = """
        #include <cstdio>
        #include "m.h"
        struct Resolver { int AddEthosU() { return 0; } } resolver;
        int shape[] = M_INPUT_0_SHAPE;
        static_assert(M_INPUT_0_RANK == 0 && M_INPUT_0_SCALE == 1 && M_OP_COUNT == 1 && M_ARENA_SIZE > 0, "");
        int main() {
          std::fputs(M_CUSTOM_OP_0, stdout);
          return m_register_ops(resolver) + m_compiled_register_ops(resolver);
        }
    """
    (tmp_path / "firmware.cc").write_text(program)
    assert compile_and_run(tmp_path, "firmware.cc").decode() == HOSTILE_NAME
    assert "ESTIMATED" in (tmp_path / "m.h").read_text()


def test_estimated_arena_is_enough_and_not_wasteful():
    python_for("micro")
    result = quantize(cnn, target="micro")
    assert 1 <= estimate_arena(load(result.to_bytes())) / result.deployment.arena_bytes < 2.5


@pytest.mark.parametrize(
    ("given", "theirs"), [("kws.cc", "kws.h"), ("kws.h", "kws.h"), ("kws.h", "kws.c"), ("kws", "kws.c")]
)
def test_hand_written_file_is_not_replaced(tmp_path, content, given, theirs):
    (tmp_path / theirs).write_bytes(b"// Mine \xe9\n")
    with pytest.raises(QuantkitError, match=f"{theirs}, which quantkit did not write"):
        write_c_array(content, tmp_path / given, Findings())
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [(theirs, b"// Mine \xe9\n")]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_header_that_any_release_wrote_is_replaced(tmp_path, content, encoding, newline):
    (tmp_path / "kws.h").write_text(_OLD_HEADER, encoding, newline=newline)
    (tmp_path / "kws.cc").write_text("// The file that was asked for.")
    write_c_array(content, tmp_path / "kws.cc", Findings())
    assert "KWS_ARENA_SIZE" in (tmp_path / "kws.h").read_text()
    assert check_c_array(tmp_path / "kws.cc") == (tmp_path / "kws.cc", tmp_path / "kws.h")


@pytest.mark.parametrize(
    ("given", "source", "header"), [("m.cpp", "m.cpp", "m.h"), ("m.h", "m.c", "m.h"), ("m.v2", "m.v2.c", "m.v2.h")]
)
def test_either_file_names_both(given, source, header):
    assert c_paths(given) == (Path(source), Path(header))


def test_folder_is_refused(tmp_path):
    with pytest.raises(QuantkitError, match="folder"):
        c_paths(tmp_path)


def test_resolver_methods_have_micros_spelling():
    lines = resolver_lines(["L2_POOL_2D", "PADV2", "SELECT_V2", "SPACE_TO_BATCH_ND", "TFLM_DECODE", 'my"op'])
    assert [line.removeprefix("resolver.Add") for line in lines[1:]] == [
        "L2Pool2D();",
        "PadV2();",
        "SelectV2();",
        "SpaceToBatchNd();",
        "Decode();",
        'Custom("my\\"op", your_registration);',
    ]


# The calls of Micro's that the documented firmware makes. This interpreter prints the room that it gets for variables.
_MICRO = """
#pragma once
#include <cstdio>
enum TfLiteStatus { kTfLiteOk };
namespace tflite {
struct MicroAllocator { static MicroAllocator* Create(uint8_t*, size_t) { return new MicroAllocator; } };
struct MicroResourceVariables {
  int room;
  static MicroResourceVariables* Create(MicroAllocator*, int room) { return new MicroResourceVariables{room}; }
};
template <unsigned> struct MicroMutableOpResolver { RESOLVER };
inline const void* GetModel(const void* data) { return data; }
struct MicroInterpreter {
  template <typename Resolver>
  MicroInterpreter(const void*, Resolver&, MicroAllocator*, MicroResourceVariables* variables) {
    std::printf("%d", variables ? variables->room : 0);
  }
  TfLiteStatus AllocateTensors() { return kTfLiteOk; }
};
}
"""


@pytest.mark.parametrize("count", [0, 2])
def test_the_documented_firmware_makes_room_for_the_variables(tmp_path, count):
    net = Net()
    x = net("TANH", net.input((1, 4)))
    for name in ("first", "second")[:count]:
        net.initialize(**{name: normal(1, 4)})
        x = net("ADD", x, net.read(name, (1, 4)))
        net.assign(name, x)
    content = net.build(x)
    write_c_array(content, tmp_path / "kws.cc", Findings())
    page = (Path(__file__).parents[2] / "docs" / "firmware.md").read_text("utf-8")
    firmware = page.partition("```cpp\n")[2].partition("```")[0]
    (tmp_path / "firmware.cc").write_text(f"{firmware}int main() {{ return !start_model(); }}\n")
    calls = resolver_lines(sorted(set(kinds(content))))[1:]
    methods = "".join(f"TfLiteStatus {call.removeprefix('resolver.').rstrip(';')} {{ return {{}}; }}" for call in calls)
    for number, header in enumerate(re.findall(r'#include "(tensorflow.*)"', firmware)):
        (tmp_path / header).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / header).write_text("" if number else _MICRO.replace("RESOLVER", methods))
    assert int(compile_and_run(tmp_path, "firmware.cc", "kws.cc")) == count
