"""Rotates the residual streams of an encoder-decoder, each where it can be. The ports keep their meaning."""

from quantkit.algorithms.rotation.folding import rotate_signatures
from quantkit.algorithms.rotation.heads import with_values_turned
from quantkit.algorithms.rotation.inputs import with_inputs_turned
from quantkit.algorithms.rotation.reweighting import Turned
from quantkit.algorithms.rotation.stream import NotRotatable
from quantkit.analysis.sharing import originals
from quantkit.graph.model import Model, Signature
from quantkit.language.encoder_decoder import EncoderDecoder
from quantkit.language.paired_window import signature_of, stepping_decoder
from quantkit.language.window import flat_step
from quantkit.results.model import Skipped
from quantkit.runtime.runner import Runner

_ENCODER = "the encoder's stream"


def halves_rotated(model: Model, pair: EncoderDecoder, seed: int, runner: Runner, turns_encoder: bool) -> Turned:
    """An encoder that shares the decoder's table turns with it in any case."""
    groups = _groups(model, pair)
    if not turns_encoder:
        groups.pop(_ENCODER, None)
    added: list[str] = []
    turned: set[str] = set()
    skipped = []
    for what, names in groups.items():
        try:
            model, new, reading = rotate_signatures(model, names, seed, runner.scratch_file())
            added += new
            turned |= reading
        except NotRotatable as reason:
            skipped.append(Skipped(f"{reason}; each layer's input is turned instead", what=what))
    if pair.entry.feedback:
        decoder = stepping_decoder(model, pair)
        model, after_heads = with_values_turned(model, decoder, flat_step(decoder, runner), seed)
        turned |= after_heads
    for entry in [pair.encoder] * turns_encoder + [pair.decoder]:
        model, turns = with_inputs_turned(model, signature_of(model, pair, entry), turned, seed)
        added += turns
    return Turned(model, added, skipped)


def _groups(model: Model, pair: EncoderDecoder) -> dict[str, list[str]]:
    """The signatures that must turn together, since they share weights. T5's two halves share their table."""
    original = originals(model)

    def weights(signature: Signature) -> set[str]:
        operands = (tensor for op in signature.subgraph.ops for tensor in op.operands)
        return {original[tensor].key for tensor in operands if tensor in original and len(tensor.shape) == 2}

    def with_sharers(half: Signature) -> list[str]:
        return [other.name for other in model.signatures if other is half or weights(other) & weights(half)]

    encoders, decoders = (with_sharers(signature_of(model, pair, entry)) for entry in (pair.encoder, pair.decoder))
    if set(encoders).isdisjoint(decoders):
        return {_ENCODER: encoders, "the decoder's stream": decoders}
    return {"the streams": list(dict.fromkeys([*encoders, *decoders]))}
