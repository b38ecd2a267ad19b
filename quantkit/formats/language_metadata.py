"""What a bundle says about its language model: special tokens, the chat template and the state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from quantkit.errors import QuantkitError

Token: TypeAlias = str | tuple[int, ...]
"""A token's text, or token ids."""

# The fields of MediaPipe's LlmParameters. Its schema comes only with all of MediaPipe, so they are read by number.
_START_ID, _STOP, _START_TEXT = 4, 5, 6


@dataclass(frozen=True)
class StateBuffer:
    name: str
    """That of the decode signature's input."""
    ports: frozenset[str]
    """The names of the inputs and outputs that share it."""
    axis: int | None
    """The axis that has a place for each token. Convolution and recurrent state have none."""


@dataclass(frozen=True, kw_only=True)
class LanguageMetadata:
    """The defaults stand for a model that came in no bundle."""

    start: Token | None = None
    """What every text starts with, which may be nothing. None leaves that to the tokenizer."""
    pad: Token | None = None
    stops: tuple[Token, ...] = ()
    template: str = ""
    """The chat template, in Jinja."""
    turns: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """What older bundles have in its place: the text before and after a turn of the user, the model or the system."""
    state: tuple[StateBuffer, ...] = ()
    sliding_window: int = 0
    neighbours: tuple[str, ...] = ()
    """The bundle's models that are no parts of the language model, such as a vision adapter."""


def from_litertlm(title: str, language: bytes | None, executor: bytes | None) -> LanguageMetadata:
    """From the sections that hold an LlmMetadata and an ExecutorMetadata."""
    from litert_lm_builder.runtime.proto import executor_metadata_pb2, llm_metadata_pb2

    about = _parsed(llm_metadata_pb2.LlmMetadata, language, title)
    running = _parsed(executor_metadata_pb2.ExecutorMetadata, executor, title).llm_executor_metadata
    affixes = {role: getattr(about.prompt_templates, role) for role in ("user", "model", "system")}
    return LanguageMetadata(
        start=None if language is None else _token(about.start_token),
        pad=_token(about.pad_token) or None,
        stops=tuple(map(_token, about.stop_tokens)),
        template=about.jinja_prompt_template,
        turns={role: (one.prefix, one.suffix) for role, one in affixes.items() if one.prefix or one.suffix},
        state=tuple(map(_state_buffer, running.state_buffers)),
        sliding_window=running.attention_mask_settings.sliding_window_size,
    )


def from_task(title: str, parameters: bytes) -> LanguageMetadata:
    """From the METADATA member."""
    from google.protobuf import empty_pb2, unknown_fields  # type: ignore[import-untyped, unused-ignore]

    start: Token | None = None
    stops = []
    for item in unknown_fields.UnknownFieldSet(_parsed(empty_pb2.Empty, parameters, title)):
        if item.field_number == _START_ID and isinstance(item.data, int):
            start = (item.data,)
        elif item.field_number == _START_TEXT and isinstance(item.data, bytes):
            start = item.data.decode(errors="replace")
        elif item.field_number == _STOP and isinstance(item.data, bytes):
            stops.append(item.data.decode(errors="replace"))
    return LanguageMetadata(start=start, stops=tuple(stops))


def _parsed(message: Any, content: bytes | None, title: str) -> Any:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

    try:
        return message.FromString(content or b"")
    except DecodeError as error:
        raise QuantkitError(f"The metadata in {title} is damaged. Download the bundle again.") from error


def _token(union: Any) -> Token:
    return union.token_str or tuple(union.token_ids.ids)


def _state_buffer(buffer: Any) -> StateBuffer:
    names = (buffer.decode_input_name, buffer.decode_output_name, buffer.prefill_input_name, buffer.prefill_output_name)
    axis = buffer.sequence_axis if buffer.HasField("sequence_axis") else None
    return StateBuffer(buffer.decode_input_name, frozenset(names), axis)
