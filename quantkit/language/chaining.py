"""Makes one signature of the calls by which a runtime reads some tokens.

With a separate embedder or a split cache, one step takes several calls: the embedders, the rotary positions and the
masks, then the decoder, then the update of the caches. Chained, they are a decoder like any other, which takes tokens
and gives back its caches. That model is run and measured, and is never written for the user.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.formats.language_metadata import LanguageMetadata
from quantkit.graph.build import Builder
from quantkit.graph.model import (
    AUXILIARY,
    EMBEDDER,
    PER_LAYER_EMBEDDER,
    Edges,
    Model,
    Signature,
    Subgraph,
    Tensor,
    reachable,
)
from quantkit.graph.traversal import closure
from quantkit.language.vectorize import Vectorizer

EMBEDDINGS = "embeddings"
_FED_BY = {EMBEDDINGS: EMBEDDER, "per_layer_embeddings": PER_LAYER_EMBEDDER}
_TOKENS = "tokens"
_SAME_INPUTS = {"token_ids": _TOKENS, "input_tokens": _TOKENS}


def chained(model: Model, about: LanguageMetadata) -> Model:
    """Its ops keep their keys and their constants. A model that needs no chaining is returned as it is."""
    renamed = {port: buffer.name for buffer in about.state for port in buffer.ports if port != buffer.name}
    if not renamed and not any(signature.part for signature in model.signatures):
        return model
    own = [signature for signature in model.signatures if not signature.part]
    signatures = [_Chain(signature.name, _SAME_INPUTS | renamed).of(model, signature) for signature in own]
    return replace(model, subgraphs=reachable([one.subgraph for one in signatures]), signatures=signatures)


def inputs_of(signature: Signature) -> dict[str, Tensor]:
    return {name: signature.subgraph.inputs[place] for name, place in signature.inputs.items()}


def outputs_of(signature: Signature) -> dict[str, Tensor]:
    return {name: signature.subgraph.outputs[place] for name, place in signature.outputs.items()}


def slices_of_caches(model: Model) -> Iterator[tuple[str, str]]:
    """The name of each port on which a decoder hands the new tokens' part of a cache over, with the cache's name."""
    for signature in (signature for signature in model.signatures if signature.part == AUXILIARY):
        edges = Edges(signature.subgraph)
        inputs = inputs_of(signature)
        for name, cache in outputs_of(signature).items():
            sources = closure([cache], edges.sources) if name in inputs else set()
            yield from ((other, name) for other, port in inputs.items() if port in sources and _holds_reals(port))


def _places(ports: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: place for place, name in enumerate(ports)}


def _holds_reals(tensor: Tensor) -> bool:
    return tensor.dtype.startswith("float") or tensor.affine is not None


def _fits(ports: Mapping[str, Tensor], name: str, other: Tensor) -> bool:
    return name in ports and ports[name].shape == other.shape


class _Chain:
    """Copies signatures one after the other. A port takes the latest value of its name, or becomes an input."""

    def __init__(self, name: str, renamed: Mapping[str, str]) -> None:
        self._name = name
        self._renamed = renamed
        self._build = Builder(f"{name}/chain")
        self._inputs: dict[str, Tensor] = {}
        self._values: dict[str, Tensor] = {}

    def of(self, model: Model, main: Signature) -> Signature:
        helpers = [signature for signature in model.signatures if signature.part == AUXILIARY]
        for name, port in inputs_of(main).items():
            if name in _FED_BY:
                self._embed(name, port, [one for one in model.signatures if one.part == _FED_BY[name]])
            elif name not in self._values:
                makers = (one for one in helpers if _fits(outputs_of(one), name, port) and name not in one.inputs)
                if maker := next(makers, None):
                    self._values |= self._call(maker)
        outputs = self._call(main)
        self._values |= outputs
        if update := next((helper for helper in helpers if self._updates_state(helper, outputs)), None):
            outputs = {name: value for name, value in outputs.items() if name not in update.inputs} | self._call(update)
        subgraph = Subgraph(
            main.subgraph.key, self._name, [*self._inputs.values()], [*outputs.values()], self._build.ops
        )
        return Signature(self._name, subgraph, _places(self._inputs), _places(outputs))

    def _updates_state(self, helper: Signature, outputs: Mapping[str, Tensor]) -> bool:
        reals = {name: port for name, port in inputs_of(helper).items() if _holds_reals(port)}
        takes_outputs = not reals.keys().isdisjoint(outputs)
        return takes_outputs and all(_fits(self._values, name, port) for name, port in reals.items())

    def _call(self, signature: Signature) -> dict[str, Tensor]:
        """Adds a copy of its ops, and returns its outputs by name."""
        copy = replace(signature, subgraph=signature.subgraph.copy())
        copy.subgraph.substitute({port: self._value(name, port) for name, port in inputs_of(copy).items()})
        self._build.ops += copy.subgraph.ops
        return {self._renamed.get(name, name): port for name, port in outputs_of(copy).items()}

    def _value(self, name: str, port: Tensor) -> Tensor:
        name = self._renamed.get(name, name)
        if name not in self._values:
            self._values[name] = self._inputs[name] = port
        value = self._values[name]
        if value.dtype != port.dtype:
            raise QuantkitError(
                f"The bundle's models disagree on {name}: it is {value.dtype} in one and {port.dtype} in another, and "
                "the runtime converts nothing between them. Quantize the whole bundle, from its float export."
            )
        if value is port or (name not in _FED_BY and (value.affine, value.shape) == (port.affine, port.shape)):
            return value
        # The runtime hands the stored numbers over as they are, whatever their scales. The port also keeps its key.
        return self._build.op("RESHAPE", [value, np.array(port.shape, np.int32)], [port]).output

    def _embed(self, name: str, port: Tensor, embedders: list[Signature]) -> None:
        count = math.prod(port.shape[:2])
        by_count = {one.subgraph.inputs[0].size: one for one in embedders if len(one.inputs) == len(one.outputs) == 1}
        embedder = by_count.get(count) or by_count.get(1)
        if embedder is None:
            return
        subgraph = embedder.subgraph.copy()
        (ids,), (rows,) = subgraph.inputs, subgraph.outputs
        if count in by_count:
            subgraph.substitute({ids: self._value(_TOKENS, ids)})
            self._build.ops += subgraph.ops
            self._values[name] = rows
            return
        # The runtime calls such an embedder once for each token.
        many = Vectorizer(f"{self._name}/{name}", count)
        many.stacks[ids] = self._value(_TOKENS, replace(ids, shape=(1, count)))
        for op in subgraph.ops:
            many.add(op)
        self._values[name] = many.stack(rows, [rows.size])
        self._build.ops += many.build.ops
