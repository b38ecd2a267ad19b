"""Shortens the names that converters give to tensors, and keeps the parts that tell one layer from another.

Such a name is a path of scopes, such as model/block_3/conv2d_7/BiasAdd. That of a fused op is the paths of all the ops
that went into it, with semicolons between them. The first is the op that gave the result.
"""

import itertools
import re
from typing import NamedTuple

from quantkit.errors import shortened

ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"
_PATH = re.compile(r"[^;]+")
# PyTorch's scopes start with the Python module of their class, which is left out.
_SCOPE = re.compile(r"(?:(?:[a-z_]\w*\.)+(?=[A-Z]))?([^/]+)")
# A number that stands alone, as in conv2d_7 or layers.3, counts layers. One after a letter may, as in block2a.
_NUMBER = re.compile(r"(?<![A-Za-z\d])\d+(?![A-Za-z\d])")
_JOINED_NUMBER = re.compile(r"(?<![\dVv])(?<!relu)\d+(?![\dDd])", re.IGNORECASE)
_WORD_BREAK = re.compile(r"[_.]+(?=[A-Za-z])")
# No converter nests deeper. It bounds the time that a made-up name can take.
_MOST_SCOPES = 64


class _Span(NamedTuple):
    start: int
    end: int


def short_name(name: str, most: int = 90) -> str:
    """At most so many letters of it, in order, with an ellipsis for each gap. So * for each ellipsis matches it."""
    if len(name) <= most:
        return name
    kept: list[_Span] = []

    def fits(span: _Span) -> bool:
        return len(_spelled(name, [*kept, span])) <= most

    for scope in _by_importance(name)[:_MOST_SCOPES]:
        number = _last_number(name, scope)
        if fits(scope):
            kept.append(scope)
        elif number and not kept:
            kept.append(_Span(max(number.end() - max(most - 2, 1), scope.start), number.end()))
            break
        elif not number:
            # Its last words tell the most. A numbered scope is not cut, since the rest may be another layer's name.
            endings = (_Span(word.end(), scope.end) for word in _WORD_BREAK.finditer(name, *scope))
            kept += itertools.islice(filter(fits, endings), 1)
            break
    return _spelled(name, kept) if kept else shortened(name, most - 1)


def _last_number(name: str, scope: _Span) -> re.Match[str] | None:
    numbers = [*_NUMBER.finditer(name, *scope)] or [*_JOINED_NUMBER.finditer(name, *scope)]
    return numbers[-1] if numbers else None


def _by_importance(name: str) -> list[_Span]:
    """The scopes of the first path and the last. Numbered ones come first, and inner ones before those around them."""
    paths = [[_Span(*scope.span(1)) for scope in _SCOPE.finditer(name, *path.span())] for path in _PATH.finditer(name)]
    # Converters append a count to a name that is taken, and some models have no other number.
    count = paths.pop() if len(paths) > 1 and name.rpartition(";")[2].isdecimal() else []
    if not paths:
        return []
    first = paths[0][::-1]
    last = _own_scopes(name, paths)

    def having(number: re.Pattern[str], scopes: list[_Span]) -> list[_Span]:
        return [scope for scope in scopes if number.search(name, *scope)]

    # The innermost scope is the op and the outermost the model, so a layer's number is most likely between them.
    layers, ends = first[1:-1], [*first[:1], *first[1:][-1:]]
    numbered = [*(having(_NUMBER, layers) or having(_JOINED_NUMBER, layers)), *having(_NUMBER, ends)]
    numbered = numbered or having(_JOINED_NUMBER, ends)
    ranked = [*numbered[:1], *count, *having(_NUMBER, last), *numbered[1:]]
    return list(dict.fromkeys([*ranked, *last[:1], *first, *last]))


def _own_scopes(name: str, paths: list[list[_Span]]) -> list[_Span]:
    """Those that the last path adds to the first, from the inside out. They name the layer before a fused activation.

    A path may also be that of another layer, which has an equal constant. Such a layer's number comes only once.
    """
    texts = [{name[start:end] for start, end in path} for path in paths]
    earlier = set().union(*texts[:-1])
    added = [scope for scope in paths[-1][::-1] if name[scope.start : scope.end] not in texts[0]]
    is_foreign = any(_NUMBER.search(name, *scope) and name[scope.start : scope.end] not in earlier for scope in added)
    return [] if is_foreign else added


def _spelled(name: str, spans: list[_Span]) -> str:
    text = ""
    reached = 0
    for start, end in [*sorted(spans), _Span(len(name), len(name))]:
        gap = name[reached:start]
        text += (gap if len(gap) <= 1 else ELLIPSIS) + name[start:end]
        reached = end
    return text
