"""Writes the fixtures of a release, when run with that release's code. README.md says how."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import surface
from flatbuffers import flexbuffers

import quantkit
from tests.builder import Net, normal, serialize

SAMPLES = 24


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


def record_statistics(folder):
    """Save each model, its samples by signature, and its statistics."""
    for build in (cnn, attention, loop, lstm, composite, signatures):
        model, samples = build()
        (folder / f"{build.__name__}.tflite").write_bytes(model)
        by_signature = samples if isinstance(samples, dict) else {"serving_default": samples}
        np.savez_compressed(folder / f"{build.__name__}.npz", **by_signature)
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
        recipe.save(folder / f"cnn.{name}.toml")
        result = quantkit.quantize(model, samples, recipe=recipe)
        outcome = {
            "layers": {op.at: [op.name, op.precision, op.weight_bits] for op in result.ops if is_promised(op, recipe)},
            "sqnr_db": round(result.comparison.sqnr_db, 1),
        }
        (folder / f"cnn.{name}.json").write_text(json.dumps(outcome) + "\n")
    quantkit.Recipe(target="micro", state="carry", feedback={"next": "state"}).save(folder / "feedback.toml")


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
    record_surface(target)
