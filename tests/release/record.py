"""Writes the fixtures of a release, when run with that release's code. README.md says how."""

import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import surface
from flatbuffers import flexbuffers

import quantkit
from tests.builder import Net, normal, serialize

SAMPLES = 24
# Between them they have every key of the format.
PROFILES = {
    "least": 'ops = ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"]\n',
    "whole": """\
version = 1
name = "some-npu"
runtime = "litert"
note = "Read the compiler's log."
max_partitions = 2
precisions = ["int8", "int16"]
weight_bits = [8, 4]
granularity = ["channel", "tensor"]
max_rank = 4
max_inner_rank = 3
max_elements = 4096
dynamic_shapes = true
fused_activations = true
ops = ["ADD", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "HARD_SWISH", "MAX_POOL_2D", "RESHAPE", "SOFTMAX"]
custom_ops = ["Detect"]

[limits.ADD]
fused_activations = false

[limits.FULLY_CONNECTED]
granularity = ["tensor"]
""",
}


def cnn():
    """Its activations are ops of their own, which quantkit may fuse or replace."""
    net = Net()
    x = net("HARD_SWISH", net.conv(net.input((1, 8, 8, 3)), 8, name="stem"))
    x = net("RELU6", net.depthwise(x, name="block/depthwise"))
    x = net("PRELU", net.conv(x, 8, name="block/conv"), np.abs(net.normal(1, 1, 8, scale=0.3)))
    window = {"filterWidth": 2, "filterHeight": 2, "strideW": 2, "strideH": 2}
    x = net("MAX_POOL_2D", x, shape=(1, 4, 4, 8), **window)
    x = net("RELU", net("ADD", x, net.conv(x, 8, size=1, name="block/residual")))
    x = net("AVERAGE_POOL_2D", x, shape=(1, 2, 2, 8), **window)
    x = net("RESHAPE", x, [1, 32], shape=(1, 32))
    x = net("LEAKY_RELU", net.dense(x, 32, name="head/hidden"), alpha=0.1)
    return net.build(net("SOFTMAX", net.dense(x, 6, name="head/logits"), beta=1.0)), normal(SAMPLES, 8, 8, 3)


def attention():
    net = Net()
    x = net.input((1, 6, 8))
    query, key, value = (net.dense(x, 8, name=name) for name in ("query", "key", "value"))
    scores = net("MUL", net("BATCH_MATMUL", query, key, shape=(1, 6, 6), adjY=True), 8**-0.5)
    mixed = net("BATCH_MATMUL", net("SOFTMAX", scores, beta=1.0), value, shape=(1, 6, 8))
    return net.build(net.dense(net("GELU", net("ADD", x, mixed)), 4)), normal(SAMPLES, 6, 8)


def loop():
    net = Net()
    start = net.dense(net.input((1, 8)), 8)
    (end,) = net.loop(3, [start], lambda body, value: [body("TANH", body.dense(value, 8))])
    return net.build(net.dense(end, 4)), normal(SAMPLES, 8)


def lstm():
    net = Net()
    return net.build(net.dense(net.lstm(net.input((1, 5, 4)), 8), 4)), normal(SAMPLES, 5, 4)


def composite():
    net = Net()
    x = net.dense(net.input((1, 8)), 8)
    inside = net.function([x], lambda inner, value: [inner("LOGISTIC", inner.dense(value, 8))])
    for _ in range(2):
        op = net.op("STABLEHLO_COMPOSITE", [x], [net.tensor((1, 8), "float32")], decompositionSubgraphIndex=inside)
        op.options |= {"name": b"test.block", "compositeAttributes": list(flexbuffers.Dumps({}))}
        op.options_table = "StableHLOCompositeOptions"
        x = op.outputs[0]
    return net.build(net.dense(x, 4)), normal(SAMPLES, 8)


def signatures():
    graphs = {}
    for seed, name in enumerate(("encode", "decode")):
        net = Net(name, seed)
        graphs[name] = net.graph(net.dense(net("RELU", net.dense(net.input((1, 8)), 8)), 4))
    return serialize(graphs), {"encode": normal(SAMPLES, 8), "decode": 3 * normal(SAMPLES, 8, seed=2)}


def sensors():
    """Its columns differ so much in size that one scale ruins it, and the rescue has to raise its first ops."""
    net = Net()
    mean = np.array([1000, 20, 0.01, -3], np.float32)
    spread = np.array([5, 2, 0.002, 1], np.float32)
    x = net("MUL", net("SUB", net.input((1, 4)), mean), 1 / spread)
    x = net.dense(x, 16, activation=1, name="hidden")
    return net.build(net.dense(x, 3, name="head")), mean + spread * normal(4 * SAMPLES, 4)


def save_model(folder, name, model, samples):
    (folder / f"{name}.tflite").write_bytes(model)
    by_signature = samples if isinstance(samples, dict) else {"serving_default": samples}
    np.savez_compressed(folder / f"{name}.npz", **by_signature)


def record_statistics(folder):
    """Save each model, its samples by signature, and its statistics."""
    for build in (cnn, attention, loop, lstm, composite, signatures):
        model, samples = build()
        save_model(folder, build.__name__, model, samples)
        quantkit.calibrate(model, samples).save(folder / f"{build.__name__}.stats")
    model, samples = cnn()
    first, second = (quantkit.calibrate(model, half) for half in np.split(samples, 2))
    first.merge(second).save(folder / "cnn.merged.stats")


def is_promised(op, recipe):
    """The file's own layers, and ops that a rule addresses. How other ops are taken apart may change."""
    is_layer = op.weight_bits and "/" not in op.at
    return is_layer or any(rule.at == op.at for rule in recipe.rules)


def record_recipes(folder):
    """Save recipes for the CNN, and beside each the precision that it gave to each op."""
    model, samples = cnn()
    recipes = {
        "settings": quantkit.Recipe(
            io="uint8",
            input_range=(-4, 4),
            effort="fast",
            ranges="minmax",
            per_tensor=True,
            integer_only=True,
            samples=16,
            seed=3,
            state="reset",
        ),
        "blocks": quantkit.Recipe(scheme="dynamic", weight_bits=4, block_size=32, effort="fast"),
        "addresses": quantkit.Recipe(
            effort="fast",
            rules=(
                quantkit.Rule(at="0#2", precision="float"),
                quantkit.Rule(at="0#4", precision="int16", ranges="mse"),
                quantkit.Rule(at="0#12", weight_bits=4),
                quantkit.Rule(op="CONV_2D", name="block/res*", precision="weight-only", per_tensor=True),
            ),
        ),
        "tuned": quantkit.tune(model, samples, min_sqnr=42, effort="fast").recipe,
    }
    for name, recipe in recipes.items():
        record_recipe(folder / f"cnn.{name}.toml", recipe, model, samples)
    quantkit.Recipe(target="micro", state="carry", feedback={"next": "state"}).save(folder / "feedback.toml")


def record_recipe(path, recipe, model, samples):
    recipe.save(path)
    result = quantkit.quantize(model, samples, recipe=recipe)
    outcome = {
        "layers": {op.at: [op.name, op.precision, op.weight_bits] for op in result.ops if is_promised(op, recipe)},
        "sqnr_db": round(result.comparison.sqnr_db, 1),
    }
    path.with_suffix(".json").write_text(json.dumps(outcome) + "\n")


def record_rescue(folder):
    model, samples = sensors()
    save_model(folder, "sensors", model, samples)
    result = quantkit.quantize(model, samples)
    assert result.rescue.regions
    record_recipe(folder / "sensors.rescued.toml", result.recipe, model, samples)


def record_profiles(folder):
    """Save each profile with what it predicts for the CNN, and a recipe that holds a copy of it."""
    model, samples = cnn()
    (folder / "profiles").mkdir(exist_ok=True)
    for name, text in PROFILES.items():
        path = Path("profiles", f"{name}.toml")
        (folder / path).write_text(text)
        with chdir(folder):  # The recipe holds the path as it was given.
            recipe = quantkit.Recipe(target=path, effort="fast")
        record_recipe(folder / f"cnn.{name}.toml", recipe, model, samples)
        deployment = quantkit.quantize(model, samples, recipe=recipe).deployment
        outcome = {
            "accelerator": deployment.accelerator,
            "on_cpu": sorted(op.type for op in deployment.unaccelerated),
            "partitions": deployment.partitions,
        }
        (folder / path).with_suffix(".json").write_text(json.dumps(outcome) + "\n")


def record_surface(folder):
    with tempfile.TemporaryDirectory() as scratch:
        lists = {
            "python": set(surface.python_facts()),
            "flags": set(surface.flag_facts()),
            "commands": set(surface.command_facts(Path(scratch), folder / "cnn.tflite")),
        }
    for name, facts in lists.items():
        (folder / f"{name}.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts)))


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    target.mkdir(exist_ok=True)
    record_statistics(target)
    record_recipes(target)
    record_rescue(target)
    record_profiles(target)
    record_surface(target)
