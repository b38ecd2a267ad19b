"""A tiny decoder, laid out as litert-torch exports one, and a driver that shares no code with quantkit."""

import json
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers

from tests.builder import Net, serialize

HEAD = 16
LETTERS = "abcdefghijklmnopqrstuvwxyz .,"


@dataclass(frozen=True)
class Tiny:
    blocks: int = 2
    width: int = 64
    vocabulary: int = 96
    context: int = 48
    prefill: int = 8
    mask: str | None = None
    """The type of the mask input, if there is one."""
    tied: bool = True
    composites: bool = True
    norm: str = "rms"
    """rms; layer, which subtracts the mean and adds a bias; or sandwich, which also normalizes what a block adds."""
    bias: bool = False

    @cached_property
    def weights(self):
        """A few channels of the stream are far larger than the rest, as they are in trained models."""
        random = np.random.default_rng(0)
        loud = np.where(np.arange(self.width) % 29 == 3, 6.0, 1.0)

        def matrix(rows, columns, scale=1.0):
            mixing = random.normal(size=(columns // 4, columns)) / np.sqrt(columns // 4)
            values = random.normal(size=(rows, columns // 4)) @ mixing + 0.3 * random.normal(size=(rows, columns))
            return np.float32(scale * values / np.sqrt(columns))

        def vector(mean, spread):
            return np.float32(mean + spread * random.normal(size=self.width))

        found = {"table": np.float32(matrix(self.vocabulary, self.width, 3) * loud), "last": vector(0.4, 0.1) / loud}
        found["head"] = found["table"] if self.tied else matrix(self.vocabulary, self.width, 4)
        found["shift"] = vector(0, 0.1)
        for block in range(self.blocks):
            found[f"before{block}"] = vector(1, 0.3)
            found[f"between{block}"] = vector(1, 0.3)
            found[f"qkv{block}"] = matrix(3 * self.width, self.width)
            found[f"out{block}"] = matrix(self.width, self.width, 0.5) * loud[:, None]
            found[f"gate{block}"] = matrix(2 * self.width, self.width)
            found[f"up{block}"] = matrix(2 * self.width, self.width)
            found[f"down{block}"] = matrix(self.width, 2 * self.width, 0.5) * loud[:, None]
            found[f"bias{block}"] = vector(0, 0.1)
        return {name: np.asarray(values, np.float32) for name, values in found.items()}

    def build(self):
        return _built(self)

    def _composite(self, net, name, attributes, operands, body):
        if not self.composites:
            return body(net, *operands)
        graph = net.function(operands, lambda inner, *values: [body(inner, *values)])
        op = net.op("STABLEHLO_COMPOSITE", operands, [net.tensor(operands[0].shape)], decompositionSubgraphIndex=graph)
        op.options |= {"name": name, "compositeAttributes": np.frombuffer(flexbuffers.Dumps(attributes), np.uint8)}
        op.options_table = "StableHLOCompositeOptions"
        return op.output

    def _norm(self, net, x, gain):
        def mean(net, x):
            return net("MEAN", x, [2], shape=(*x.shape[:2], 1), keepDims=True)

        def rms(net, x, gain):
            return net("MUL", net("MUL", x, net("RSQRT", net("ADD", mean(net, net("MUL", x, x)), 1e-5))), gain)

        gain = net.constant(self.weights[gain])
        if self.norm == "layer":
            return net("ADD", rms(net, net("SUB", x, mean(net, x)), gain), self.weights["shift"])
        return self._composite(net, b"odml.rms_norm", {"epsilon": 1e-5}, [x, gain], rms)

    def _dense(self, net, x, name, bias=None):
        weights = self.weights[name]
        bias = self.weights[bias] if bias and self.bias else None
        shape = (*x.shape[:2], len(weights))
        return net("FULLY_CONNECTED", x, weights, bias, shape=shape, name=name, keepNumDims=True)

    def _attention(self, net, query, keys, values, mask):
        def by_head(x):
            return net("TRANSPOSE", x, [0, 2, 1, 3], shape=(1, x.shape[2], x.shape[1], x.shape[3]))

        _, count, heads, _ = query.shape
        query = by_head(net("MUL", query, HEAD**-0.5))
        scores = net("BATCH_MATMUL", query, by_head(keys), shape=(1, heads, count, self.context), adjY=True)
        shares = net("SOFTMAX", net("ADD", scores, mask), beta=1.0)
        return by_head(net("BATCH_MATMUL", shares, by_head(values), shape=(1, heads, count, HEAD)))

    def _mask(self, net, positions, count):
        shape = (1, 1, count, self.context)
        if self.mask == "float32":
            return net.input(shape, "mask")
        if self.mask == "bool":
            allowed = net.input(shape, "mask", "bool")
        else:
            column = net("RESHAPE", positions, [1, 1, count, 1], shape=(1, 1, count, 1), dtype="int32")
            allowed = net("LESS_EQUAL", np.arange(self.context, dtype=np.int32), column, shape=shape, dtype="bool")
        return net("SELECT_V2", allowed, 0.0, -1e30, shape=shape)

    def signature(self, count):
        """As in real exports, a prefill stops once it has written the last caches."""
        net = Net(f"for{count}")
        heads = (1, count, self.width // HEAD, HEAD)
        stream = (1, count, self.width)
        tokens = net.input([1, count], "tokens", "int32")
        positions = net.input([count], "input_pos", "int32")
        mask = self._mask(net, positions, count)
        ids = net("RESHAPE", tokens, [count], shape=[count], dtype="int32")
        rows = net("EMBEDDING_LOOKUP", ids, self.weights["table"], shape=stream[1:], name="table")
        x = net("RESHAPE", rows, stream, shape=stream)
        places = net("RESHAPE", net("CAST", positions, shape=[count]), [1, count, 1, 1], shape=(1, count, 1, 1))
        turn = net("COS", net("MUL", places, np.float32(0.7 ** np.arange(HEAD)), shape=(1, count, 1, HEAD)))
        first = net("SLICE", positions, [0], [1], shape=[1], dtype="int32")
        corner = net("CONCATENATION", [0], first, [0, 0], shape=[4], dtype="int32", axis=0)
        outputs = []
        for block in range(self.blocks):
            joined = self._dense(net, self._norm(net, x, f"before{block}"), f"qkv{block}")
            parts = (net("SLICE", joined, [0, 0, part * self.width], stream, shape=stream) for part in range(3))
            query, key, value = (net("RESHAPE", part, heads, shape=heads) for part in parts)
            for kind, update in (("k", net("MUL", key, turn)), ("v", value)):
                old = net.input((1, self.context, *heads[2:]), f"kv_cache_{kind}_{block}")
                outputs.append(net("DYNAMIC_UPDATE_SLICE", old, update, corner, name=old.name))
            operands = [net("MUL", query, turn), *outputs[-2:], mask]
            name = b"odml.scaled_dot_product_attention"
            seen = self._composite(net, name, {"scale": HEAD**-0.5}, operands, self._attention)
            added = self._dense(net, net("RESHAPE", seen, stream, shape=stream), f"out{block}", f"bias{block}")
            x = net("ADD", x, self._norm(net, added, f"before{block}") if self.norm == "sandwich" else added)
            normed = self._norm(net, x, f"between{block}")
            gate = self._dense(net, normed, f"gate{block}")
            hidden = net("MUL", net("MUL", gate, net("LOGISTIC", gate)), self._dense(net, normed, f"up{block}"))
            x = net("ADD", x, self._dense(net, hidden, f"down{block}"))
        if count == 1:
            outputs.append(self._dense(net, self._norm(net, x, "last"), "head"))
            outputs[-1].name = "logits"
        graph = net.graph(*outputs)
        graph.prune(lambda _: True)
        return graph


@cache
def _built(tiny):
    return serialize({f"prefill_{tiny.prefill}": tiny.signature(tiny.prefill), "decode": tiny.signature(1)})


def _mask_for(port, positions):
    allowed = (np.arange(port["shape"][-1]) <= positions[:, None])[None, None]
    return allowed if port["dtype"] is np.bool_ else np.float32(np.where(allowed, 0, -np.inf))


def logits(content, tokens, prefill=True):
    """The logits after each token that the prefill signature did not take."""
    runtime = Interpreter(model_content=content, num_threads=1)
    prefilling = next(name for name in runtime.get_signature_list() if name != "decode")
    decode = runtime.get_signature_runner("decode")
    ports = decode.get_input_details()
    caches = {name: np.zeros(port["shape"], np.float32) for name, port in ports.items() if name.startswith("kv_")}

    def call(runner, start, count):
        inputs = {"tokens": np.int32([tokens[start : start + count]])}
        inputs["input_pos"] = np.arange(start, start + count, dtype=np.int32)
        if "mask" in ports:
            inputs["mask"] = _mask_for(ports["mask"], inputs["input_pos"])
        results = runner(**inputs, **caches)
        caches.update({name: results[name] for name in caches})
        return results

    done = int(prefilling.rpartition("_")[2]) if prefill else 0
    if prefill:
        call(runtime.get_signature_runner(prefilling), 0, done)
    return np.stack([call(decode, place, 1)["logits"].reshape(-1) for place in range(done, len(tokens))])


def log_softmax(rows):
    rows = np.float64(rows) - rows.max(axis=-1, keepdims=True)
    return rows - np.log(np.exp(rows).sum(axis=-1, keepdims=True))


def kl(float_model, other, windows):
    both = ([log_softmax(logits(content, tokens)) for tokens in windows] for content in (float_model, other))
    expected, actual = map(np.concatenate, both)
    return float((np.exp(expected) * (expected - actual)).sum(axis=1).mean())


def token_ids(*shape, seed=1):
    return np.random.default_rng(seed).integers(0, Tiny.vocabulary, shape, np.int32)


def own_text(content, count, length, seed=1):
    """Token ids that the model itself finds likely: three in four are its best guess, and the rest are random."""
    runtime = Interpreter(model_content=content, num_threads=1)
    decode = runtime.get_signature_runner("decode")
    ports = decode.get_input_details()
    windows = token_ids(count, length, seed=seed)
    for tokens in windows:
        caches = {name: np.zeros(port["shape"], np.float32) for name, port in ports.items() if name.startswith("kv_")}
        for place in range(length - 1):
            inputs = {"tokens": np.int32([[tokens[place]]]), "input_pos": np.int32([place])}
            if "mask" in ports:
                inputs["mask"] = _mask_for(ports["mask"], inputs["input_pos"])
            results = decode(**inputs, **caches)
            caches = {name: results[name] for name in caches}
            if place % 4:
                tokens[place + 1] = results["logits"].argmax()
    return windows


def text(characters, seed=1):
    letters = "".join(np.random.default_rng(seed).choice(list(LETTERS), characters))
    return "\n".join(letters[start : start + 60].strip() for start in range(0, characters, 60)) + "\n"


def tokenizer_json(framed=False):
    """One token for each letter. A framed one puts [CLS] and [SEP] around a text."""
    vocabulary = {token: number for number, token in enumerate(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "\n", *LETTERS])}
    frame = {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "[UNK]"}
    return json.dumps({"version": "1.0", "model": model, "post_processor": frame if framed else None}).encode()
