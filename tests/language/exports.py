"""One tiny language model in each form that litert-torch's export_hf writes, and the same model in plain numpy.

The graphs are built by hand, op for op as that exporter spells them. The driver shares no code with quantkit.
"""

import re
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers

from quantkit.graph.codes import TYPE_CODES
from tests.builder import Net, reshape, serialize
from tests.language import bundles
from tests.language.decoders import log_softmax

WIDTH, HEADS, GROUPS, HEAD, VOCABULARY, PREFILL, PAD = 64, 4, 2, 16, 96, 12, 3
FREQUENCIES = np.float32(0.3 ** np.arange(HEAD // 2))


@dataclass(frozen=True)
class Export:
    embedder: str = ""
    """separate, or single if that takes one token at a time."""
    per_layer: bool = False
    gpu: bool = False
    split: bool = False
    ring: int = 0
    """The places of the first block's cache, if that is a ring buffer. A token then sees half as many."""
    state: str = ""
    """What the first block has in place of attention: conv, recurrent or delta, which is a custom op."""
    half: bool = False
    """Whether the caches are float16."""
    logits_type: str = "float32"
    lengths: tuple = (40,)
    """Of the caches. -1 is dynamic."""
    sandwich: bool = False
    """Gemma 3's layout: norms on the queries, on the keys and on what each block adds."""
    grid: int = 0
    """If given, the weights lie on grids of 4 bits with a scale for every so many."""

    @cached_property
    def weights(self):
        """A few channels of the stream, the keys and the values are far larger than the rest."""
        random = np.random.default_rng(0)

        def matrix(rows, columns, scale=1.0):
            return scale * random.normal(size=(rows, columns)) / np.sqrt(columns)

        def loud(size, every):
            return np.where(np.arange(size) % every == 3, 6.0, 1.0)

        found = {"table": matrix(VOCABULARY, WIDTH, 3) * loud(WIDTH, 29), "extra": matrix(VOCABULARY, 2 * WIDTH, 2)}
        found["last"] = random.normal(0.4, 0.1, WIDTH) / loud(WIDTH, 29)
        keys = loud(GROUPS * HEAD, HEAD // 2)[:, None] ** 2
        for block in "01":
            found |= {name + block: random.normal(1, 0.3, WIDTH) for name in ("before", "between", "after")}
            found |= {
                name + block: random.normal(1, 0.1, HEAD) * keys[:HEAD, 0] ** p for name, p in (("qn", -1), ("kn", 1))
            }
            found["q" + block] = matrix(WIDTH, WIDTH) / np.tile(keys, (2, 1))
            found["k" + block] = matrix(GROUPS * HEAD, WIDTH) * keys
            found["v" + block] = matrix(GROUPS * HEAD, WIDTH) * loud(GROUPS * HEAD, 13)[:, None]
            found["o" + block] = matrix(WIDTH, WIDTH, 0.3) * loud(WIDTH, 29)[:, None]
            found |= {name + block: matrix(2 * WIDTH, WIDTH) for name in ("gate", "up")}
            found["down" + block] = matrix(WIDTH, 2 * WIDTH, 0.5) * loud(WIDTH, 29)[:, None]
        found["taps"] = matrix(WIDTH, 3)
        found["in"] = matrix(WIDTH, WIDTH)
        for name in (name for name, values in found.items() if self.grid and values.shape[1:] >= (WIDTH,)):
            blocks = found[name].reshape(-1, self.grid)
            steps = 2.0 ** np.round(np.log2(np.abs(blocks).max(axis=1, keepdims=True) / 5))
            found[name] = (np.clip(np.rint(blocks / steps), -8, 7) * steps).reshape(found[name].shape)
        return {name: np.float32(values) for name, values in found.items()}

    def logits(self, tokens):
        """In numpy, after each of the tokens."""
        w = {name: np.float64(values) for name, values in self.weights.items()}
        places = np.arange(len(tokens))
        angles = np.tile(places[:, None] * FREQUENCIES, 2)

        def norm(x, gain):
            return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5) * w[gain]

        def heads(x, name, gain=None):
            x = (x @ w[name].T).reshape(len(x), -1, HEAD).swapaxes(0, 1)
            if gain:
                x = norm(x, gain) if self.sandwich else x
                x = x * np.cos(angles) + np.concatenate([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * np.sin(
                    angles
                )
            return np.repeat(x, HEADS // len(x), axis=0)

        def attention(x, block):
            back = places[:, None] - places
            scores = heads(x, "q" + block, "qn" + block) @ heads(x, "k" + block, "kn" + block).swapaxes(1, 2) / 4
            seen = (back >= 0) & (back < (self.ring // 2 if self.ring and block == "0" else len(x)))
            shares = np.exp(log_softmax(np.where(seen, scores, -1e9)))
            return (shares @ heads(x, "v" + block)).swapaxes(0, 1).reshape(x.shape)

        def carried(x):
            if self.state == "conv":
                return sum(np.pad(x, ((2, 0), (0, 0)))[tap : tap + len(x)] * w["taps"][:, tap] for tap in range(3))
            if self.state == "recurrent":
                return np.tril(0.5 ** np.abs(places[:, None] - places)) @ x
            memory, rows = np.zeros((HEADS, HEAD, HEAD)), []
            for row in x.reshape(-1, HEADS, HEAD):
                key = np.repeat(np.tanh(row[:GROUPS]) / 4, 2, axis=0)[:, :, None]
                memory *= np.exp(-0.3)
                memory += key * 0.6 * (row[:, None] - (key * memory).sum(axis=1, keepdims=True))
                rows.append((key * memory).sum(axis=1).reshape(-1))
            return np.array(rows)

        x = w["table"][tokens]
        for block in "01":
            normed = norm(x, "before" + block)
            mixed = carried(normed @ w["in"].T) if self.state and block == "0" else attention(normed, block)
            added = mixed @ w["o" + block].T
            x = x + (norm(added, "after" + block) if self.sandwich else added)
            normed = norm(x, "between" + block)
            gate = normed @ w["gate" + block].T
            hidden = gate / (1 + np.exp(-gate)) * (normed @ w["up" + block].T)
            x = x + (hidden + self.per_layer * w["extra"][tokens]) @ w["down" + block].T
        return norm(x, "last") @ w["table"].T

    def models(self):
        """The files of its bundle, by their type."""
        return dict(_models(self))

    def task(self, **others):
        """As a bundle with no metadata, which needs no optional package."""
        return bundles.task({f"TF_LITE_{kind}": content for kind, content in (self.models() | others).items()})

    def litertlm(self, folder, about=None, **others):
        """As a bundle with the exporter's metadata."""
        models = self.models()
        axes = {f"kv_cache_{kind}_{block}": axis for kind, axis in (("k", 2), ("v", 3)) for block in "01"}
        if self.state:
            axes = {"kv_cache_c_0": None, "kv_cache_k_1": 2, "kv_cache_v_1": 3}
        ports = ("prefill_input_name", "prefill_output_name", "decode_input_name", "decode_output_name")
        state = [dict.fromkeys(ports, name) | {"sequence_axis": axis} for name, axis in axes.items()]
        running = {"state_buffers": state, "attention_mask_settings": {"sliding_window_size": self.ring // 2}}
        about = {"pad_token": {"token_ids": {"ids": [PAD]}}} | (about or {})
        return bundles.litertlm(folder, models.pop("PREFILL_DECODE"), about, running, **models | others)


class _Graph(Net):
    """One signature, for so many tokens."""

    def __init__(self, export, name, count, length=0):
        super().__init__(name)
        self.export, self.count, self.length = export, count, length
        self.outputs = []

    def port(self, name, shape, dtype="float32"):
        return next((tensor for tensor in self.inputs if tensor.name == name), None) or self.input(shape, name, dtype)

    def give(self, name, tensor):
        tensor.name = name
        self.outputs.append(tensor)
        return tensor

    def done(self):
        graph = self.graph(*self.outputs)
        graph.prune(lambda _: True)
        return graph

    def cast(self, x, dtype="float32"):
        types = {"inDataType": TYPE_CODES[x.dtype], "outDataType": TYPE_CODES[dtype]}
        return x if x.dtype == dtype else self("CAST", x, shape=x.shape, dtype=dtype, **types)

    def part(self, x, axis, start, size):
        shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
        begin = [start * (place == axis) for place in range(len(shape))]
        return self("SLICE", x, begin, shape, shape=shape, dtype=x.dtype)

    def joined(self, axis, *parts):
        shape = (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])
        return self("CONCATENATION", *parts, shape=shape, dtype=parts[0].dtype, axis=axis)

    def swapped(self, x, *order):
        return self("TRANSPOSE", x, order, shape=[x.shape[axis] for axis in order])

    def product(self, left, right):
        return self("BATCH_MATMUL", left, right, shape=(*left.shape[:3], right.shape[2]), adjY=True)

    def composite(self, name, operands, body):
        inner = _Graph(self.export, self._key(), self.count)
        results = body(inner, *(inner.input(t.shape, inner._key(), t.dtype) for t in operands))
        outputs = [self.tensor(tensor.shape, tensor.dtype) for tensor in results]
        op = self.op("STABLEHLO_COMPOSITE", operands, outputs, decompositionSubgraphIndex=inner.graph(*results))
        op.options |= {"name": name, "compositeAttributes": np.frombuffer(flexbuffers.Dumps({"epsilon": 1e-5}), "u1")}
        op.options_table = "StableHLOCompositeOptions"
        return outputs

    def norm(self, x, gain):
        def rms(net, x, gain):
            mean = net("MEAN", net("MUL", x, x), [len(x.shape) - 1], shape=(*x.shape[:-1], 1), keepDims=True)
            return [net("MUL", net("MUL", x, net("RSQRT", net("ADD", mean, 1e-5))), gain)]

        return self.composite(b"odml.rms_norm", [x, self.constant(self.export.weights[gain])], rms)[0]

    def layer(self, x, name):
        weights = self.export.weights[name]
        return self(
            "FULLY_CONNECTED", x, weights, None, shape=(*x.shape[:2], len(weights)), name=name, keepNumDims=True
        )

    def lookup(self, port, table):
        ids = self(
            "RESHAPE", self.port(port, [1, self.count], "int32"), [self.count], shape=[self.count], dtype="int32"
        )
        weights = self.export.weights[table]
        rows = self("EMBEDDING_LOOKUP", ids, weights, shape=(self.count, weights.shape[1]))
        return reshape(self, rows, 1, *rows.shape)

    @property
    def positions(self):
        return self.port("input_pos", [self.count], "int32")

    def rotary(self):
        column = reshape(self, self.cast(self.positions), 1, 1, self.count, 1)
        angles = self("MUL", column, np.tile(FREQUENCIES, 2), shape=(1, 1, self.count, HEAD))
        return self("COS", angles), self("SIN", angles)

    def cache(self, kind, block):
        places = self.export.ring if self.export.ring and block == "0" else self.length
        shape = (1, GROUPS, places, HEAD) if kind == "k" else (1, GROUPS, HEAD, places)
        return self.port(f"kv_cache_{kind}_{block}", shape, "float16" if self.export.half else "float32")

    def written(self, old, entries, axis, positions):
        if old.shape[axis] == self.export.ring:
            places = self("FLOOR_MOD", positions, self.export.ring, shape=positions.shape, dtype="int32")
            hot = self("ONE_HOT", places, self.export.ring, 1.0, 0.0, shape=(self.count, self.export.ring), axis=-1)
            hot = self("MUL", hot, reshape(self, self.is_valid(), self.count, 1))
            operands = (hot, entries) if axis == 2 else (entries, hot)
            spread = self("BATCH_MATMUL", *operands, shape=old.shape, adjX=axis == 2)
            where = self("GREATER", self("SUM", hot, [0], shape=hot.shape[1:]), 0.0, shape=hot.shape[1:], dtype="bool")
            shape = (-1, 1) if axis == 2 else (1, -1)
            where = self("RESHAPE", where, shape, shape=np.zeros(where.size).reshape(shape).shape, dtype="bool")
            return self("SELECT_V2", where, spread, old, shape=old.shape)
        zero = self.constant([0])
        corner = self.joined(0, *(self.part(positions, 0, 0, 1) if at == axis else zero for at in range(4)))
        new = self("DYNAMIC_UPDATE_SLICE", old, self.cast(entries, old.dtype), corner, shape=old.shape, dtype=old.dtype)
        new.shape_signature = old.shape_signature
        return new

    def is_valid(self):
        """As the exporter finds the padding of a prefill."""
        tokens = self.port("tokens", [1, self.count], "int32")
        return self.cast(self("NOT_EQUAL", tokens, PAD, shape=tokens.shape, dtype="bool"))

    def attention(self, x, block, cosines, sines):
        export, count = self.export, self.count

        def heads(name, gain=None):
            rows = self.layer(x, name + block)
            rows = self.swapped(reshape(self, rows, 1, count, rows.shape[2] // HEAD, HEAD), 0, 2, 1, 3)
            if not gain:
                return rows
            rows = self.norm(rows, gain + block) if export.sandwich else rows
            first, second = (self.part(rows, 3, start, HEAD // 2) for start in (0, HEAD // 2))
            turned = self.joined(3, self("MUL", second, -1.0), first)
            return self("ADD", self("MUL", rows, cosines), self("MUL", turned, sines))

        query = reshape(self, self("MUL", heads("q", "qn"), 0.25), 1, GROUPS, 2 * count, HEAD)
        entries = [heads("k", "kn"), self.swapped(heads("v"), 0, 1, 3, 2)]
        caches = [self.cache(kind, block) for kind in "kv"]
        is_ring = bool(export.ring) and block == "0"
        reads_first = export.split or (is_ring and count > 1)

        def update(net, *operands):
            return [net.written(operands[place], operands[place + 2], place + 2, operands[4]) for place in (0, 1)]

        if export.split:
            for kind, tensor in zip("kv", entries, strict=True):
                self.give(f"kv_slice_{kind}_{block}", tensor)
        else:
            operands = [*caches, *entries, self.positions]
            if export.gpu:
                operands.append(self.port("param_tensor", [1, 1, 1, 7], "int32"))
            updated = self.composite(b"odml.cache_update", operands, update) if export.gpu else update(self, *operands)
            updated = [self.give(old.name, new) for old, new in zip(caches, updated, strict=True)]
        keys, values = map(self.cast, caches if reads_first else updated)
        places = keys.shape[2] if self.length > 0 else -1
        name = "mask_global" if export.split else "local_mask" if is_ring else "mask"
        mask = self.port(name, (1, 1, count, places + count * reads_first), "bool" if export.gpu else "float32")
        mask = self.joined(2, mask, mask)
        scores = self.product(query, keys)
        scores = self.joined(3, scores, self.product(query, entries[0])) if reads_first else scores
        hidden = self("SELECT_V2", mask, scores, -1e4, shape=scores.shape) if export.gpu else self("ADD", scores, mask)
        shares = self("SOFTMAX", hidden, beta=1.0)
        for tensor in (mask, scores, hidden, shares) if places < 0 else ():
            tensor.shape_signature = (*tensor.shape[:3], -1)
        seen = self.product(self.part(shares, 3, 0, places) if reads_first else shares, values)
        if reads_first:
            seen = self("ADD", seen, self.product(self.part(shares, 3, places, count), entries[1]))
        return reshape(self, self.swapped(reshape(self, seen, 1, HEADS, count, HEAD), 0, 2, 1, 3), 1, count, WIDTH)

    def carried(self, x):
        """Padding leaves the state as it is."""
        count, valid = self.count, reshape(self, self.is_valid(), 1, self.count, 1)
        x = self.layer(x, "in")
        if self.export.state == "conv":
            rows = self.joined(1, self.port("kv_cache_c_0", (1, 2, WIDTH)), x)
            read = self.cast(self("SUM", valid, [0, 1], shape=[1]), "int32")
            kept = self("ADD", read, [0, 1], shape=[2], dtype="int32")
            self.give("kv_cache_c_0", self("GATHER", rows, kept, shape=(1, 2, WIDTH), axis=1))
            taps = [
                self("MUL", self.part(rows, 1, tap, count), self.export.weights["taps"][:, tap]) for tap in range(3)
            ]
            return self("ADD", self("ADD", *taps[:2]), taps[2])
        if self.export.state == "recurrent":
            state, rows = self.port("kv_cache_c_0", (1, 1, WIDTH)), []
            for token in range(count):
                change = self("SUB", self.part(x, 1, token, 1), self("MUL", state, 0.5))
                state = self("ADD", state, self("MUL", change, self.part(valid, 1, token, 1)))
                rows.append(state)
            self.give("kv_cache_c_0", state)
            return self.joined(1, *rows)
        values = self.swapped(reshape(self, x, 1, count, HEADS, HEAD), 0, 2, 1, 3)
        keys = self("MUL", self("TANH", self.part(values, 1, 0, GROUPS)), 0.25)
        row, shape = reshape(self, valid, 1, 1, count), (1, HEADS, count)
        gates = [self("MUL", row, np.full((HEADS, 1), factor, np.float32), shape=shape) for factor in (0.6, -0.3)]
        old = self.port("kv_cache_c_0", (1, HEADS, HEAD, HEAD))
        op = self.op("CUSTOM", [keys, keys, values, *gates, old], [self.like(values), self.like(old)])
        op.custom_code = "gated_delta_update"
        self.give("kv_cache_c_0", op.outputs[1])
        return reshape(self, self.swapped(op.output, 0, 2, 1, 3), 1, count, WIDTH)

    def decoder(self):
        export, count = self.export, self.count
        x = self.port("embeddings", (1, count, WIDTH)) if export.embedder else self.lookup("tokens", "table")
        ports = (self.port(f"pos_emb_{name}", (1, 1, count, HEAD)) for name in ("cos", "sin"))
        rotary = tuple(ports) if export.split else self.rotary()
        for block in "01":
            normed = self.norm(x, "before" + block)
            mixed = self.carried(normed) if export.state and block == "0" else self.attention(normed, block, *rotary)
            added = self.layer(mixed, "o" + block)
            x = self("ADD", x, self.norm(added, "after" + block) if export.sandwich else added)
            normed = self.norm(x, "between" + block)
            gate = self.layer(normed, "gate" + block)
            hidden = self("MUL", self("MUL", gate, self("LOGISTIC", gate)), self.layer(normed, "up" + block))
            if export.per_layer:
                hidden = self("ADD", hidden, self.port("per_layer_embeddings", hidden.shape))
            x = self("ADD", x, self.layer(hidden, "down" + block))
        if count == 1:
            self.give("logits", self.cast(self.layer(self.norm(x, "last"), "table"), export.logits_type))

    def embedder(self, table):
        self.give("embeddings", self.lookup("token_ids", table))

    def rope(self):
        for name, tensor in zip(("cos", "sin"), self.rotary(), strict=True):
            self.give(f"pos_emb_{name}", tensor)

    def mask(self):
        count, length = self.count, self.length
        self.port("input_tokens", (1, count), "int32")
        places = np.tile(np.arange(length, dtype=np.int32), (1, 1, count, 1))
        earlier = self("LESS", places, self.port("time_step", (), "int32"), shape=places.shape, dtype="bool")
        causal = np.tril(np.ones((1, 1, count, count), bool))
        own = self("LOGICAL_AND", causal, self.port("valid_mask", (1, count), "bool"), shape=causal.shape, dtype="bool")
        allowed = self.joined(3, earlier, own)
        self.give("mask_global", self("MUL", self.cast(self("LOGICAL_NOT", allowed, dtype="bool")), -100.0))

    def cache_update(self):
        for block, (kind, axis) in ((block, pair) for block in "01" for pair in (("k", 2), ("v", 3))):
            old = self.cache(kind, block)
            entries = self.port(f"kv_slice_{kind}_{block}", (*old.shape[:axis], self.count, *old.shape[axis + 1 :]))
            self.give(old.name, self.written(old, entries, axis, self.positions))


@cache
def _models(export):
    def signatures(role, build, *arguments, counts=(PREFILL, 1), length=export.lengths[0], suffix=""):
        found = {}
        for count in counts:
            name = (f"prefill{role}_{count}" if count > 1 else f"decode{role}") + suffix
            graph = _Graph(export, name, count, length)
            build(graph, *arguments)
            found[name] = graph.done()
        return found

    decoder = {}
    for length in export.lengths:
        decoder |= signatures("", _Graph.decoder, length=length, suffix=f"_cache_{length}" * (len(export.lengths) > 1))
    models = {"PREFILL_DECODE": decoder}
    if export.embedder:
        counts = (1,) if export.embedder == "single" else (PREFILL, 1)
        models["EMBEDDER"] = signatures("_embedder", _Graph.embedder, "table", counts=counts)
    if export.per_layer:
        models["PER_LAYER_EMBEDDER"] = signatures("_per_layer", _Graph.embedder, "extra")
    if export.split:
        helpers = {"_rope": _Graph.rope, "_mask": _Graph.mask, "_cache_update": _Graph.cache_update}
        models["AUX"] = {name: one for role, build in helpers.items() for name, one in signatures(role, build).items()}
    return {kind: serialize(graphs) for kind, graphs in models.items()}


class Runtime:
    """Runs a bundle's files as LiteRT-LM does: buffers go from port to port as they are, and start as zero bytes."""

    def __init__(self, contents, length=40):
        interpreters = [Interpreter(model_content=content, num_threads=1) for content in contents]
        names = ((one, name) for one in interpreters for name in one.get_signature_list())
        self.calls = {re.sub(f"_cache_{length}$", "", name): one.get_signature_runner(name) for one, name in names}
        self.length = length
        self.inputs = self.calls["decode"].get_input_details()

    def _shape(self, port):
        return [self.length if size < 0 else size for size in port["shape_signature"]]

    def _mask(self, port, positions, window):
        places = self._shape(port)[3]
        held = np.arange(places)
        if window:
            ring = 2 * window
            last = positions[0] - (places > ring)
            held = np.concatenate([last - (last - np.arange(ring)) % ring, positions])[:places]
        back = positions[:, None] - held
        seen = ((held >= 0) & (back >= 0) & (back < (window or places)))[None, None]
        return seen if port["dtype"] is np.bool_ else np.float32(np.where(seen, 0, -1e30))

    def _step(self, values, tokens, start):
        count = len(tokens)
        positions = np.arange(start, start + count, dtype=np.int32)
        values |= dict.fromkeys(("tokens", "token_ids", "input_tokens"), np.int32([tokens]))
        values |= {
            "input_pos": positions,
            "time_step": np.array(start, np.int32),
            "valid_mask": np.ones((1, count), bool),
        }
        values["param_tensor"] = np.int32([[[[start, start + count, start + count, 0, 0, 0, 0]]]])
        for role, port in (("_per_layer", "per_layer_embeddings"), ("_embedder", "embeddings")):
            if embed := self.calls.get(f"decode{role}"):
                values[port] = np.concatenate([embed(token_ids=np.int32([[one]]))["embeddings"] for one in tokens], 1)
        for role in ("_rope", "_mask", "", "_cache_update"):
            if call := self.calls.get(f"prefill{role}_{count}" if count > 1 else f"decode{role}"):
                ports = call.get_input_details()
                for name in ports.keys() & {"mask", "local_mask"}:
                    window = self.inputs[name]["shape"][3] // 2 if name == "local_mask" else 0
                    values[name] = self._mask(ports[name], positions, window)
                values |= call(**{name: values[name] for name in ports})

    def logits(self, tokens):
        """After each token that the one prefill did not take."""
        state = {name: port for name, port in self.inputs.items() if name.startswith("kv_cache")}
        values = {name: np.zeros(self._shape(port), port["dtype"]) for name, port in state.items()}
        self._step(values, tokens[:PREFILL], 0)
        scale = self.calls["decode"].get_output_details()["logits"]["quantization"][0] or 1.0
        rows = []
        for place in range(PREFILL, len(tokens)):
            self._step(values, tokens[place : place + 1], place)
            rows.append(values["logits"].reshape(-1) * scale)
        return np.array(rows)


def files_in(bundle):
    if bundle.startswith(b"LITERTLM"):
        return [content for _, _, content in bundles.sections(bundle) if content[4:8] == b"TFL3"]
    return list(bundles.task_members(bundle).values())


def text_of(*shape, seed=1):
    """Token ids, none of which is the padding."""
    return np.random.default_rng(seed).integers(PAD + 1, VOCABULARY, shape, np.int32)


def kl_of(export, bundle, length=40):
    """Of a bundle's files from the model in numpy."""
    runtime = Runtime(files_in(bundle), length)
    texts = text_of(4, length, seed=9)
    expected = log_softmax(np.concatenate([export.logits(tokens)[PREFILL:] for tokens in texts]))
    actual = log_softmax(np.concatenate([runtime.logits(tokens) for tokens in texts]))
    return float((np.exp(expected) * (expected - actual)).sum(axis=1).mean())
