"""A tiny encoder-decoder that copies its input, in each exported form, and a driver that shares no code with quantkit.

Frame p of a sample holds the code of a letter. The decoder at position p attends to that frame and writes the letter.
Small random layers lie on the way, so that there is something to round.
"""

import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from tests.builder import Net, reshape, serialize

TOKENS = ["<pad>", "</s>", "|", *"abcdefghijklmnopqrstuvwxyz", "<a>", "<b>", "<c>"]
PAD, STOP = 0, 1
WIDTH, FRAMES, CONTEXT = 64, 24, 20
# So many channels hold the position, and the others the letter.
PLACES = FRAMES
CODES = np.float32(np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH - PLACES, len(TOKENS))))[0].T)
# The padding of a text then reads as its end.
CODES[PAD] = 0.5 * CODES[STOP]


@dataclass(frozen=True)
class Copier:
    cached: bool = True
    named: bool = True
    """If not, the ports are args_0, output_0 and so on, as litert-torch calls positional ones."""
    text: bool = False
    """Whether the encoder takes token ids and a mask, and shares the decoder's table."""
    prefill: int = 0
    stuck_at: int | None = None
    """A position whose embedding is that of another, which `looks_at` names."""
    looks_at: int = FRAMES - 1

    @cached_property
    def table(self):
        return np.pad(CODES, ((0, 0), (PLACES, 0)))

    @cached_property
    def positions(self):
        rows = 2 * np.eye(CONTEXT, WIDTH, dtype=np.float32)
        if self.stuck_at is not None:
            rows[self.stuck_at] = 2 * np.eye(FRAMES, WIDTH)[self.looks_at]
        return rows

    def _weights(self, seed, rows=WIDTH, columns=WIDTH, scale=0.02):
        return np.float32(scale * np.random.default_rng(seed).normal(size=(rows, columns)))

    def _dense(self, net, x, weights):
        return net(
            "FULLY_CONNECTED", x, np.float32(weights), None, shape=(*x.shape[:2], len(weights)), keepNumDims=True
        )

    def _norm(self, net, x, seed):
        square = net("MEAN", net("MUL", x, x), [2], shape=(*x.shape[:2], 1), keepDims=True)
        gain = 1 + self._weights(seed, 1)[0]
        return net("MUL", net("MUL", x, net("RSQRT", net("ADD", square, 1e-5))), gain)

    def _mlp(self, net, x, seed):
        hidden = net("GELU", self._dense(net, self._norm(net, x, seed), self._weights(seed + 1, 128, scale=0.1)))
        return net("ADD", x, self._dense(net, hidden, self._weights(seed + 2, WIDTH, 128, 0.004)))

    def _attend(self, net, query, keys, values, mask=None):
        scores = net("BATCH_MATMUL", query, keys, shape=(1, query.shape[1], keys.shape[1]), adjY=True)
        scores = scores if mask is None else net("ADD", scores, mask)
        return net("BATCH_MATMUL", net("SOFTMAX", scores, beta=1.0), values, shape=query.shape)

    def _embedded(self, net, ids):
        flat = net("RESHAPE", ids, [ids.size], shape=[ids.size], dtype="int32")
        return reshape(net, net("EMBEDDING_LOOKUP", flat, self.table, shape=(ids.size, WIDTH)), 1, ids.size, WIDTH)

    def _named(self, graph):
        if not self.named:
            for side, prefix in ((graph.inputs, "args"), (graph.outputs, "output")):
                for number, tensor in enumerate(side):
                    tensor.name = f"{prefix}_{number}"
        return graph

    def encoder(self):
        net = Net("encode")
        if self.text:
            x = self._embedded(net, net.input([1, FRAMES], "input_ids", "int32"))
            net.input([1, FRAMES], "attention_mask", "int32")
        else:
            frames = net.input([1, FRAMES, WIDTH - PLACES], "features")
            x = net(
                "TANH", self._dense(net, frames, np.eye(WIDTH, WIDTH - PLACES, -PLACES) + self._weights(1, columns=40))
            )
        x = self._mlp(net, net("ADD", x, np.eye(FRAMES, WIDTH, dtype=np.float32)), 2)
        heard = self._norm(net, x, 5)
        heard.name = "heard"
        return self._named(net.graph(heard))

    def decoder(self, count):
        net = Net(f"decode{count}")
        heard = net.input([1, FRAMES, WIDTH], "heard")
        x = net("MUL", self._embedded(net, net.input([1, count], "tokens", "int32")), 0.2)
        hidden = None
        if self.text:
            kept = net("CAST", net.input([1, FRAMES], "encoder_attention_mask", "int32"), shape=(1, FRAMES))
            hidden = net("MUL", net("SUB", kept, 1.0), 0.5)
        outputs = []
        if self.cached:
            places = net.input([count], "input_pos", "int32")
            x = net(
                "ADD", x, reshape(net, net("EMBEDDING_LOOKUP", places, self.positions, shape=(count, WIDTH)), *x.shape)
            )
        else:
            x = net("ADD", x, self.positions)
        mask = net.input([1, count, CONTEXT], "mask")
        normed = self._norm(net, x, 10)
        query, *entries = (self._dense(net, normed, self._weights(11 + number, scale=0.05)) for number in range(3))
        if self.cached:
            first = net("SLICE", places, [0], [1], shape=[1], dtype="int32")
            corner = net("CONCATENATION", [0], first, [0], shape=[3], dtype="int32", axis=0)
            olds = [net.input([1, CONTEXT, WIDTH], f"kv_{kind}") for kind in "kv"]
            pairs = zip(olds, entries, strict=True)
            outputs = entries = [net("DYNAMIC_UPDATE_SLICE", old, new, corner, name=old.name) for old, new in pairs]
        x = net("ADD", x, self._dense(net, self._attend(net, query, *entries, mask), self._weights(14)))

        place = np.diag(np.arange(WIDTH) < PLACES)
        query = self._dense(net, self._norm(net, x, 20), 0.5 * place + self._weights(21, scale=0.005))
        keys = self._dense(net, heard, 0.6 * place + self._weights(22, scale=0.005))
        values = self._dense(net, heard, np.eye(WIDTH) - place + self._weights(23, scale=0.01))
        seen = self._attend(net, query, keys, values, hidden)
        x = self._mlp(net, net("ADD", x, self._dense(net, seen, np.eye(WIDTH) + self._weights(24, scale=0.01))), 30)
        logits = self._dense(net, self._norm(net, x, 40), self.table)
        logits.name = "logits"
        graph = net.graph(*outputs) if 1 < count < CONTEXT else net.graph(logits, *outputs)
        graph.prune(lambda _: True)
        return self._named(graph)

    def halves(self):
        """As two files."""
        return serialize({"encode": self.encoder()}), serialize(self._decoders())

    def _decoders(self):
        prefill = {"prefill": self.decoder(self.prefill)} if self.prefill else {}
        return {"decode": self.decoder(1 if self.cached else CONTEXT), **prefill}

    def build(self):
        return serialize({"encode": self.encoder(), **self._decoders()})


def vocabulary(folder):
    path = folder / "vocab.json"
    path.write_text(json.dumps({token: number for number, token in enumerate(TOKENS)}))
    return path


def sentences(count, seed=1):
    """Each has three words."""
    random = np.random.default_rng(seed)
    words = ("".join(random.choice(TOKENS[3:29], random.integers(3, 6))) for _ in range(3 * count))
    return [" ".join(next(words) for _ in range(3)) for _ in range(count)]


def ids_of(text):
    return [TOKENS.index(letter) for letter in text.replace(" ", "|")]


def recordings(texts, seed=1):
    random = np.random.default_rng(seed)
    frames = CODES[[[*ids_of(text), *[STOP] * (FRAMES - len(text))] for text in texts]]
    for text, own in zip(texts, frames, strict=True):
        own[: len(text)] += 0.04 * random.normal(size=own[: len(text)].shape)
    return frames


def transcribe(content, frames):
    """For the form with names and caches. Buffers pass from one call to the next as they are."""

    def stored(values, port):
        scale, zero = port["quantization"]
        if scale:
            values = np.clip(np.rint(values / scale) + zero, np.iinfo(port["dtype"]).min, np.iinfo(port["dtype"]).max)
        return values.astype(port["dtype"])

    runtime = Interpreter(model_content=content, num_threads=1)
    encode, decode = map(runtime.get_signature_runner, ("encode", "decode"))
    ports = decode.get_input_details()
    texts = []
    for own in frames:
        values = encode(features=stored(own[None], encode.get_input_details()["features"]))
        values |= {name: stored(np.zeros(ports[name]["shape"]), ports[name]) for name in ("kv_k", "kv_v")}
        tokens = [PAD]
        while tokens[-1] != STOP and len(tokens) < CONTEXT:
            mask = stored(np.where(np.arange(CONTEXT) < len(tokens), 0, -1e9)[None, None], ports["mask"])
            values |= decode(tokens=np.int32([tokens[-1:]]), input_pos=np.int32([len(tokens) - 1]), mask=mask, **values)
            tokens.append(int(values.pop("logits").argmax()))
        texts.append("".join(TOKENS[token] for token in tokens if token > STOP).replace("|", " "))
    return texts
