"""What the data says, before it is read, about the signatures that it is for."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from quantkit.data.arguments import by_entry
from quantkit.data.options import Arguments, Samples
from quantkit.data.records import LABEL_KEYS, Calls
from quantkit.data.signatures import is_addressed
from quantkit.runtime.program import Entry


def names_no_signature(data: Any) -> bool:
    """Whether it is a folder or a file that cannot name one, as an .npz can by its arrays and a script by its pairs."""
    source = Samples(None).around(data).source
    paths = source.texts if isinstance(source, Arguments) else [source]
    is_bare = len(paths) == 1 and isinstance(paths[0], str | os.PathLike) and os.path.exists(paths[0])
    if not is_bare:
        return False
    names = os.listdir(paths[0]) if os.path.isdir(paths[0]) else [os.fspath(paths[0])]
    return not any(name.lower().endswith(".npz") for name in names)


def is_for_others(data: Any, entries: Sequence[Entry], own: int) -> bool:
    """Whether it shows samples for another entry point than this one."""
    source = Samples(None).around(data).source
    if isinstance(source, Arguments):
        return bool(by_entry(source.texts, entries).keys() - {None, own})
    entry = entries[own]
    ours = {entry.signature, *LABEL_KEYS, *(port.name for port in entry.inputs)}
    theirs = {name for other in entries for name in (other.signature, *(port.name for port in other.inputs))} - ours

    def shows_others(item: Any) -> bool:
        if isinstance(item, Calls):
            return True
        return item[0] in theirs if is_addressed(item) else isinstance(item, Mapping) and not theirs.isdisjoint(item)

    return any(map(shows_others, source if isinstance(source, list) else [source]))
