"""Links: outputs that the application hands to an input of a later call, of the same signature or of another.

No file says which those are. A link is written from an output's name to an input's, and either name may have its
signature's and a slash before it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from quantkit.errors import QuantkitError, listed
from quantkit.runtime.program import Entry, Port

Side = Literal["inputs", "outputs"]


class End(NamedTuple):
    """One port of one entry point."""

    entry: int
    position: int
    port: Port


def position_of(name: str, ports: tuple[Port, ...]) -> int | None:
    """Users may give the signature's name or the tensor's. The signature's wins."""
    for names in ([port.name for port in ports], [port.tensor_name for port in ports]):
        if name in names:
            return names.index(name)
    return None


def qualified(entry: Entry, port: Port) -> str:
    return f"{entry.signature}/{port.name}"


def long_axes(port: Port) -> list[int]:
    return [size for size in port.shape if size != 1]


def _ends(name: str, entries: Sequence[Entry], side: Side) -> Iterator[End]:
    for number, entry in enumerate(entries):
        ports: tuple[Port, ...] = getattr(entry, side)
        # A model of a bundle has its own name before its signature's, and either will do.
        scopes = ["", f"{entry.signature}/", f"{str(entry.signature).partition('/')[0]}/"]
        places = (position_of(name.removeprefix(scope), ports) for scope in scopes)
        if (position := next((place for place in places if place is not None), None)) is not None:
            yield End(number, position, ports[position])


def _pairs(source: str, target: str, entries: Sequence[Entry]) -> list[tuple[End, End]]:
    """Signatures may use one name for unlike things, so a pair must agree in shape too."""
    outputs, inputs = list(_ends(source, entries, "outputs")), list(_ends(target, entries, "inputs"))
    return [(out, into) for out in outputs for into in inputs if long_axes(out.port) == long_axes(into.port)]


def with_links(entries: Sequence[Entry], links: Mapping[str, str]) -> tuple[Entry, ...]:
    """Inputs of one name and size share a buffer, as a decoder's caches do, unless a link names their signature."""
    gives: list[dict[tuple[int, str], None]] = [{} for _ in entries]
    takes: list[dict[tuple[int, str], None]] = [{} for _ in entries]
    for source, target in links.items():
        for output, input_ in _pairs(source, target, entries):
            name = input_.port.name if target == input_.port.tensor_name else target
            buffer = f"{name}/{math.prod(input_.port.shape)}"
            gives[output.entry][output.position, buffer] = None
            takes[input_.entry][input_.position, buffer] = None
    sides = zip(entries, gives, takes, strict=True)
    return tuple(replace(entry, gives=tuple(given), takes=tuple(taken)) for entry, given, taken in sides)


def check_links(entries: Sequence[Entry], links: Mapping[str, str]) -> None:
    """Refuse a link that names no port, or whose ports cannot share a buffer."""
    for source, target in links.items():
        refusal = f"Cannot feed {source} to {target}"
        sides: tuple[tuple[str, Side], ...] = ((source, "outputs"), (target, "inputs"))
        for name, side in sides:
            if not any(True for _ in _ends(name, entries, side)):
                names = listed(dict.fromkeys(port.name for entry in entries for port in getattr(entry, side)))
                raise QuantkitError(f"{refusal}, since {name} is none of the model's {side}. Those are {names}.")
        if not _pairs(source, target, entries):
            raise QuantkitError(f"{refusal}: their shapes differ. Check the names.")


def links_by_name(entries: Sequence[Entry]) -> dict[str, str]:
    """Each output with the name, shape and type of another signature's input.

    A name that one signature both takes and gives may be state or a mere likeness, so that is left to the user.
    """
    ambiguous = {port.name for entry in entries for port in entry.outputs if port.name in _names(entry.inputs)}
    wanted = {(port.name, port.shape, port.dtype) for entry in entries for port in entry.inputs}
    return {
        qualified(entry, port): port.name
        for entry in entries
        for port in entry.outputs
        if entry.signature and port.name not in ambiguous and (port.name, port.shape, port.dtype) in wanted
    }


def _names(ports: Sequence[Port]) -> set[str]:
    return {port.name for port in ports}


def chain_of(entries: Sequence[Entry]) -> list[int]:
    """The entry points in calling order, if only the first needs samples and links feed the others. Else empty."""
    order = [number for number, entry in enumerate(entries) if not entry.from_others]
    if len(order) != 1:
        return []
    while len(order) < len(entries):
        given = {buffer for number in order for _, buffer in entries[number].gives}
        ready = (
            number
            for number, entry in enumerate(entries)
            if number not in order and len({at for at, buffer in entry.takes if buffer in given}) == len(entry.inputs)
        )
        if (following := next(ready, None)) is None:
            return []
        order.append(following)
    return order
