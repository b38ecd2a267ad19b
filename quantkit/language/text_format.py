"""How a language model's runtime spells text: the start, pad and stop tokens, and conversations."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from quantkit.data.tokenizer import Tokenizer
from quantkit.errors import QuantkitError
from quantkit.formats.language_metadata import LanguageMetadata, Token

Turns = Sequence[tuple[str, str]]
"""Each turn's role and text."""

# Templates that name today's date get this one, so that a run gives the same bytes on any day.
_DATE = "26 Jul 2024"


@dataclass(frozen=True)
class TextFormat:
    tokenizer: Tokenizer | None
    """Token ids need none."""
    about: LanguageMetadata

    @cached_property
    def start(self) -> tuple[int, ...]:
        if self.about.start is None:
            return self.tokenizer.start if self.tokenizer else ()
        return self._ids(self.about.start)

    @cached_property
    def pad(self) -> int | None:
        ids = self._ids(self.about.pad or ())
        return ids[0] if len(ids) == 1 else None

    @cached_property
    def stops(self) -> list[tuple[int, ...]]:
        """Each series of tokens that ends an answer."""
        return [ids for ids in map(self._ids, self.about.stops) if ids]

    def _ids(self, token: Token) -> tuple[int, ...]:
        if isinstance(token, tuple):
            return token
        if self.tokenizer is None:
            return ()
        found = self.tokenizer.find(token)
        return tuple(self.tokenizer.encode(token)) if found is None else (found,)

    @property
    def has_template(self) -> bool:
        return bool(self.about.template or self.about.turns)

    def conversation(self, turns: Turns, asks: bool = False) -> str:
        """Its text without the start token. If it `asks`, it ends where the model's answer begins."""
        if self.about.template:
            return self._rendered(turns, asks)
        affixes = {**self.about.turns, "assistant": self.about.turns.get("model", ("", ""))}
        text = "".join(text.join(affixes.get(role, ("", ""))) for role, text in turns)
        return text + affixes["assistant"][0] * asks

    def _rendered(self, turns: Turns, asks: bool) -> str:
        ends = [stop for stop in self.about.stops if isinstance(stop, str)]
        try:
            return self._render(
                messages=[{"role": role, "content": text} for role, text in turns],
                add_generation_prompt=asks,
                bos_token="",
                eos_token=ends[0] if ends else "",
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise QuantkitError(
                f"The bundle's chat template fails on the conversation that starts {turns[0][1][:40]!r}: {error}. "
                'Correct that conversation, or give it written out as {"text": ...}.'
            ) from error

    @cached_property
    def _render(self) -> Callable[..., str]:
        """The template comes with the bundle, so it runs in Jinja's sandbox. The settings are Hugging Face's."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.globals.update(raise_exception=_refuse, strftime_now=lambda _: _DATE)
        jinja.filters["tojson"] = lambda value, indent=None: json.dumps(value, ensure_ascii=False, indent=indent)
        return jinja.from_string(self.about.template).render


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
