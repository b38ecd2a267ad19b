"""Finds the models of a bundle that feed each other, and so are quantized and measured as one."""

from collections.abc import Mapping
from dataclasses import replace

from quantkit.formats.parts import side_by_side
from quantkit.graph.interface import entries_of
from quantkit.graph.links import links_by_name
from quantkit.graph.model import Model
from quantkit.graph.traversal import connected
from quantkit.language.pairing import NotPaired, find_encoder_decoder


def linked_members(members: Mapping[str, Model], stated: Mapping[str, str], pairs_only: bool) -> list[str]:
    """The one that is called last comes first. It is empty if none feeds another.

    `stated` are the user's links. With `pairs_only`, nothing but an encoder-decoder counts.
    """
    # Ports are matched by their names, which only a signature gives.
    whole = side_by_side(Model([]), {name: model for name, model in members.items() if model.signatures})
    if len(whole.signatures) < 2:
        return []
    owners = {signature.name: signature.part for signature in whole.signatures}
    try:
        pair = find_encoder_decoder(whole, stated)
    except NotPaired as problem:
        # Once they are joined, the user hears what is missing.
        return _distinct([owners[name] for name in reversed(problem.signatures)])
    if pair:
        return _distinct([owners[str(pair.entries[number].signature)] for number in (pair.decoder, pair.encoder)])
    if pairs_only:
        return []
    entries = entries_of(replace(whole, links={**links_by_name(entries_of(whole)), **stated}))
    feeding = [
        (owners[str(giver.signature)], owners[str(taker.signature)])
        for giver in entries
        for taker in entries
        if any(buffer in taker.from_others.values() for _, buffer in giver.gives)
    ]
    givers = {giver for giver, taker in feeding if giver != taker}
    largest = max(connected(members, feeding), key=len)
    return _distinct(sorted(largest, key=lambda name: name in givers))


def _distinct(names: list[str]) -> list[str]:
    return names if len(set(names)) > 1 else []
