"""Names and sentences, made fit for a page."""

import re

from markupsafe import Markup

from quantkit.errors import printable, shortened

_CODE = re.compile(r"`([^`]+)`")


def with_short_names(sentence: str) -> str:
    """Any very long word in it is taken to be a name."""
    return " ".join(shortened(word, 48) for word in sentence.split(" "))


def with_code(sentence: str) -> Markup:
    """What stands between backticks is set as code, and everything is escaped."""
    parts = _CODE.split(printable(sentence))
    return Markup().join(Markup("<code>{}</code>").format(part) if n % 2 else part for n, part in enumerate(parts))
