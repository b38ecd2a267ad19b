"""Text as samples for an encoder, such as BERT, which reads one padded text in each call."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.data.documents import Document, read_documents
from quantkit.data.options import Samples
from quantkit.data.tokenizer import load_tokenizer
from quantkit.errors import QuantkitError, listed
from quantkit.formats.source import Source
from quantkit.kernels import Array
from quantkit.runtime.program import Port, Program

_log = logging.getLogger(__name__)

# Words in an input's name, and what they say that it takes. The order of the roles is BERT's order of inputs.
_ROLES = {"ids": (), "mask": ("mask",), "types": ("type", "segment"), "positions": ("pos",)}
# For a model that takes texts of any length. Every encoder in common use has at least this many positions.
_MAX_TOKENS = 512


def encoded(data: Any, source: Source, program: Program) -> Any:
    """Arrays by input, if the model has a tokenizer and the data is text. Other data comes back as it is."""
    documents = read_documents(data) if source.tokenizer else None
    if not source.tokenizer or documents is None:
        return data
    if not any(isinstance(document.content, str) for document in documents):
        return data
    ports = _ports_by_role(source, program)
    tokenizer = load_tokenizer(source.tokenizer)
    texts = _texts(documents)
    size = ports["ids"].shape_signature[-1]
    room = (size if size > 0 else _MAX_TOKENS) - len(tokenizer.start) - len(tokenizer.end)
    rows = []
    for text in texts:
        is_text = isinstance(text.content, str)
        ids = tokenizer.encode(str(text.content)) if is_text else list(text.content)
        rows.append([*tokenizer.start, *ids[:room], *tokenizer.end] if is_text else ids[:room])
    length = size if size > 0 else max(map(len, rows))
    _log.info("Tokenized %d texts into rows of %d tokens.", len(rows), length)
    mask = np.arange(length) < np.array([len(row) for row in rows])[:, None]
    values: dict[str, Array] = {
        "ids": np.array([row + [tokenizer.padding] * (length - len(row)) for row in rows]),
        "mask": mask,
        "types": np.zeros(mask.shape),
        "positions": np.broadcast_to(np.arange(length), mask.shape),
    }
    arrays = {port.name: values[role].astype(port.dtype) for role, port in ports.items()}
    samples = replace(Samples(None).around(data), source=arrays)
    labels = [text.label for text in texts]
    if samples.labels is None and any(label is not None for label in labels):
        return replace(samples, labels=labels)
    return samples


def _texts(documents: list[Document]) -> list[Document]:
    """Each line of a text file is a sample, as each record of a JSON Lines file is."""
    texts = []
    for document in documents:
        if document.is_file:
            texts += [Document(line.strip()) for line in str(document.content).split("\n") if line.strip()]
        else:
            texts.append(document)
    if not texts:
        raise QuantkitError("There is no text in the data. Give one sample on each line.")
    return texts


def _ports_by_role(source: Source, program: Program) -> dict[str, Port]:
    inputs = program.entries[0].inputs
    named = {role: port for port in inputs for role, words in _ROLES.items() if _mentions(port, words)}
    # Inputs whose names say nothing take the roles that are left, in the order of their names.
    unnamed = sorted((port for port in inputs if port not in named.values()), key=lambda port: port.name)
    ports = named | dict(zip((role for role in _ROLES if role not in named), unnamed, strict=False))
    rows_of_tokens = len({port.shape_signature for port in inputs}) == 1 and len(inputs[0].shape) <= 2
    if len(program.entries) > 1 or len(ports) != len(inputs) or "ids" not in ports or not rows_of_tokens:
        signatures = (
            f"{entry.signature or 'it'} takes {listed(p.name for p in entry.inputs)}" for entry in program.entries
        )
        raise QuantkitError(
            f"Text cannot be fed to {source.title}, since it is neither a decoder that takes tokens, positions and "
            f"caches nor an encoder that takes token ids and a mask: {'; '.join(signatures)}. "
            "Give arrays, or no samples."
        )
    return ports


def _mentions(port: Port, words: tuple[str, ...]) -> bool:
    return any(word in port.name.lower() for word in words)
