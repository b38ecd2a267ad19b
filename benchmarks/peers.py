"""Quantizes one model with another tool: python peers.py TOOL SCHEME MODEL SAMPLES OUT

It imports nothing of quantkit, so the peers may live in an environment of their own.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

Calls = list[dict[str, Any]]


def read_calls(path: str, model: str) -> Calls:
    """Neither peer knows sequences, so a sequence's calls follow one another."""
    from ai_edge_litert.interpreter import Interpreter

    ports = Interpreter(model_path=model).get_signature_runner().get_input_details()
    with np.load(path) as arrays:
        in_graph_order = sorted(ports, key=lambda name: ports[name]["index"])
        columns = {name: arrays[name].reshape(-1, *ports[name]["shape"]) for name in in_graph_order}
    return [dict(zip(columns, call, strict=True)) for call in zip(*columns.values(), strict=True)]


def with_tensorflow(scheme: str, model: str, samples: str) -> bytes:
    """It has no public way to quantize a .tflite, so these are the calls that TFLiteConverter makes."""
    if scheme != "int8":
        sys.exit("it takes a .tflite only for int8")
    calls = read_calls(samples, model)
    from tensorflow.lite.python.convert import mlir_quantize
    from tensorflow.lite.python.optimize.calibrator import Calibrator, add_intermediate_tensors

    calibrator = Calibrator(add_intermediate_tensors(Path(model).read_bytes()))
    calibrated = calibrator.calibrate(lambda: ([*call.values()] for call in calls))
    return bytes(mlir_quantize(calibrated, enable_variable_quantization=True))


def with_litert_quantizer(scheme: str, model: str, samples: str, mode: str, output: str) -> None:
    """The scheme may also be the name of one of its recipes."""
    from litert_quantizer import calibrator, quantizer, recipe

    name = {"int8": "static_wi8_ai8", "int16": "static_wi8_ai16", "dynamic": "dynamic_wi8_afp32"}.get(scheme, scheme)
    if not hasattr(recipe, name):
        sys.exit(f"it has no {scheme} recipe")
    tool = quantizer.Quantizer(model, getattr(recipe, name)())
    statistics = None
    if tool.need_calibration:
        from ai_edge_litert.interpreter import Interpreter

        (signature,) = Interpreter(model_path=model).get_signature_list()
        calls = {signature: read_calls(samples, model)}
        statistics = tool.calibrate(calls, num_threads=2, mode=calibrator.CalibrationMode[mode])
    # Writing straight to the file is its quickest way, but it will not replace one.
    Path(output).unlink(missing_ok=True)
    tool.quantize(statistics, serialize_to_path=output)


def main(tool: str, scheme: str, model: str, samples: str, output: str) -> None:
    if tool == "tensorflow":
        Path(output).write_bytes(with_tensorflow(scheme, model, samples))
    else:
        mode = "CALIBRATION_PROFILER_BASED" if tool.endswith("profiler") else "CALIBRATION_PRESERVE_ALL_TENSORS"
        with_litert_quantizer(scheme, model, samples, mode, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
