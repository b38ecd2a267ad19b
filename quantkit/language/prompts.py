"""The tokens that an encoder-decoder starts from, and those that end what it writes."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from quantkit.data.tokenizer import Tokenizer
from quantkit.errors import QuantkitError
from quantkit.language.text_format import TextFormat

_WHISPER_START = "<|startoftranscript|>"
# Whisper's English models have this many tokens. They have those for languages too, but were not trained with them.
_ENGLISH_VOCABULARY = 51_864
_IDS = re.compile(r"\s*\d{1,9}(\s*,\s*\d{1,9})*\s*")

Expects = Callable[[int, int], bool]
"""Whether the model, having read only the first token, takes the second for one that may follow."""


@dataclass(frozen=True)
class Prompt:
    choices: tuple[tuple[int, ...], ...]
    """For each position, the tokens that may stand there. Among several, the model takes its likeliest."""
    stops: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.choices)


def prompt_for(text: TextFormat, vocabulary: int, language: str | None, given: str | None, expects: Expects) -> Prompt:
    """`language` and `given` are the user's --language and --prompt."""
    tokenizer = text.tokenizer
    assert tokenizer
    whole, words = _parsed(given, tokenizer)
    choices: list[tuple[int, ...]] = [(token,) for token in whole or _usual_start(text, vocabulary, expects)]
    if not whole and choices[0] == (tokenizer.find(_WHISPER_START),) and (len(choices) == 1 or language):
        choices[1:] = _whisper_settings(tokenizer, vocabulary, language)
    elif language:
        cause = "--prompt spells out the whole prompt" if whole else "the tokenizer is not Whisper's"
        raise QuantkitError(f"Leave out --language, since {cause}. --prompt sets the decoder's first tokens.")
    prompt = Prompt((*choices, *((token,) for token in words)), _stops(text))
    if beyond := [token for tokens in (*prompt.choices, prompt.stops) for token in tokens if token >= vocabulary]:
        raise QuantkitError(
            f"The token {beyond[0]} is beyond the model's {vocabulary}. Check --prompt, and that the tokenizer is the "
            "model's own."
        )
    return prompt


def _parsed(given: str | None, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The whole prompt if it is ids or starts with a special token, and otherwise words to follow the usual one."""
    if not given:
        return [], []
    if _IDS.fullmatch(given):
        return [int(number) for number in given.split(",")], []
    tokens = tokenizer.encode(given)
    is_special = given.lstrip().startswith(("<", "[")) and not tokenizer.decode(tokens[:1]).strip()
    return (tokens, []) if is_special else ([], tokens)


def _usual_start(text: TextFormat, vocabulary: int, expects: Expects) -> tuple[int, ...]:
    tokenizer = text.tokenizer
    assert tokenizer
    if text.about.start and text.start:
        return text.start
    if (whisper := tokenizer.find(_WHISPER_START)) is not None:
        return (whisper,)
    if not tokenizer.start:
        return (tokenizer.padding,)  # As T5 does.
    # BART reads the end of a text and then its start. TrOCR has the same tokenizer, but loses a word after the start.
    both = (*tokenizer.end, *tokenizer.start)
    can_ask = tokenizer.end and max(both) < vocabulary
    return tokenizer.end if can_ask and not expects(both[0], both[1]) else both


def _whisper_settings(tokenizer: Tokenizer, vocabulary: int, language: str | None) -> list[tuple[int, ...]]:
    """The language, the task and the lack of timestamps."""
    names = (_WHISPER_START, "<|translate|>", "<|transcribe|>", "<|notimestamps|>")
    start, translate, transcribe, untimed = map(tokenizer.find, names)
    if start is None or translate is None or transcribe is None or untimed is None:
        raise QuantkitError("The tokenizer lacks some of Whisper's special tokens. Give the model's own, or --prompt.")
    code = language and language.strip().lower()
    if vocabulary == _ENGLISH_VOCABULARY:
        if code not in (None, "en"):
            raise QuantkitError("This Whisper model knows only English. Leave out --language.")
        return [(untimed,)]
    languages = tuple(range(start + 1, translate))
    if code:
        if (token := tokenizer.find(f"<|{code}|>")) not in languages:
            raise QuantkitError(f"Whisper has no language {language!r}. Give its code, such as en, de or ja.")
        languages = (token,)
    return [languages, (transcribe,), (untimed,)]


def _stops(text: TextFormat) -> tuple[int, ...]:
    tokenizer = text.tokenizer
    assert tokenizer
    named = (tokenizer.find(token) for token in ("<|endoftext|>", "</s>"))
    stops = [ids[0] for ids in text.stops if len(ids) == 1] or tokenizer.end[-1:] or [n for n in named if n is not None]
    if not stops:
        raise QuantkitError("The tokenizer has no token that ends a text, such as </s>. Give the model's own.")
    return tuple(stops)
