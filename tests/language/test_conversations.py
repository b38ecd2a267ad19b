"""Conversations are read as the bundle's runtime spells them."""

import json

import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.data.documents import read_documents
from quantkit.data.tokenizer import Tokenizer
from quantkit.formats.language_metadata import LanguageMetadata
from quantkit.language.corpus import windows_of
from quantkit.language.decoder import find_decoder
from quantkit.language.text_format import TextFormat
from tests.builder import load
from tests.language.decoders import Tiny, text
from tests.language.exports import Export

BY_LETTER = Tokenizer(lambda words: [ord(letter) - 32 for letter in words], str, {"<s>": 95}.get, 96, start=(94,))
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)
SPELLINGS = [
    {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": [{"text": "yes"}]}]},
    {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yes"}]},
    {"messages": [{"role": "User ", "content": "hi"}, {"role": "GPT", "content": "yes"}]},
    [{"role": "user", "content": "hi"}, {"role": "model", "content": "yes"}],
    {"prompt": "hi", "completion": "yes"},
    {"instruction": "hi", "input": "", "output": "yes"},
    {"prompt": [{"role": "user", "content": "hi"}], "completion": [{"role": "assistant", "content": "yes"}]},
]


def windows(records, **about):
    rows = windows_of(read_documents(records), find_decoder(load(Tiny().build())), format_of(**about), 0, 0)
    return ["".join(chr(token + 32) for token in row) for row in rows]


def format_of(**about):
    return TextFormat(BY_LETTER, LanguageMetadata(**about))


@pytest.mark.parametrize("record", SPELLINGS)
@pytest.mark.parametrize("about", [{"template": TEMPLATE}, {"turns": {"user": ("[u]", ""), "model": ("[a]", "")}}])
def test_every_window_starts_with_the_start_token_and_a_templated_conversation(record, about):
    found = windows([record] * 20, start="<s>", **about)
    assert len(found) > 4 and {window[:15] for window in found} == {"\x7f[u]hi[a]yes[u]"}
    assert format_of(**about).conversation([("user", "hi")], asks=True) == "[u]hi[a]"


def test_a_long_conversation_gives_several_windows_and_plain_text_stays_plain():
    found = windows([{"prompt": "hi", "completion": "x" * 200}, {"text": "y" * 200}], template=TEMPLATE, start=())
    assert found[0] == "y" * 48 and sum(window.startswith("[u]hi[a]xx") for window in found) == 1
    assert sum(set(window) == {"x"} for window in found) >= 2


@pytest.mark.parametrize(("start", "ids"), [(None, (94,)), ((), ()), ("<s>", (95,)), ((7, 8), (7, 8))])
def test_the_bundles_start_token_wins_even_if_it_has_none(start, ids):
    assert format_of(start=start).start == ids


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for %}", "Expected an expression"),
    ],
)
def test_a_template_that_fails_or_reaches_outside_is_named(template, cause):
    with pytest.raises(QuantkitError, match=f"chat template fails on the conversation that starts 'hi': .*{cause}"):
        windows(SPELLINGS[:1], template=template)


def test_a_bundle_is_asked_through_its_template_and_one_without_says_so(tmp_path):
    pytest.importorskip("tokenizers")
    chats = tmp_path / "chats.jsonl"
    chats.write_text(
        "".join(json.dumps({"prompt": line, "completion": line}) + "\n" for line in text(400).split("\n")[:-1])
    )
    path = Export().litertlm(tmp_path, {"jinja_prompt_template": TEMPLATE})
    templated = quantkit.compare(path, path, chats, jobs=1)
    assert templated.continuations[0].prompt.endswith("?") and templated.same_tokens == templated.answer_tokens
    assert not any("template" in warning for warning in templated.warnings)
    path = Export().litertlm(tmp_path)
    assert any("no chat template" in warning for warning in quantkit.compare(path, path, chats, jobs=1).warnings)
