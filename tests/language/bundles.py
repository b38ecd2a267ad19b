"""Bundles as Google's tools write them, and their contents."""

import io
import zipfile

import pytest

from tests.language.decoders import tokenizer_json


def task(members, zeros=2):
    file = io.BytesIO(bytes(zeros))
    file.seek(zeros)
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


def task_members(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def litertlm(folder, decoder, about=None, running=None, **other_models):
    """`about` and `running` are fields of its two kinds of metadata. Other models go by their type, such as AUX."""
    builder = pytest.importorskip("litert_lm_builder.litertlm_builder")
    from litert_lm_builder.runtime.proto import executor_metadata_pb2, llm_metadata_pb2

    def saved(name, content):
        (folder / name).write_bytes(content)
        return str(folder / name)

    about = llm_metadata_pb2.LlmMetadata(max_num_tokens=48, **about or {})
    made = builder.LitertLmFileBuilder().add_llm_metadata(saved("about.pb", about.SerializeToString()))
    if running:
        state = executor_metadata_pb2.ExecutorMetadata(llm_executor_metadata=running)
        made.add_executor_metadata(saved("state.pb", state.SerializeToString()))
    for kind, content in {**other_models, "PREFILL_DECODE": decoder}.items():
        made.add_tflite_model(saved(f"{kind}.tflite", content), builder.TfLiteModelType[kind])
    made.add_hf_tokenizer(saved("tokenizer.json", tokenizer_json()))
    with open(folder / "model.litertlm", "wb") as file:
        made.build(file)
    return folder / "model.litertlm"


def sections(content):
    """Each section's type, keys and bytes."""
    from litert_lm_builder.litertlm_header_schema_py_generated import LiteRTLMMetaData

    listing = LiteRTLMMetaData.GetRootAs(content[32 : int.from_bytes(content[24:32], "little")]).SectionMetadata()
    found = []
    for section in map(listing.Objects, range(listing.ObjectsLength())):
        assert section.BeginOffset() % 16384 == 0
        keys = [section.Items(number).Key() for number in range(section.ItemsLength())]
        found.append((section.DataType(), keys, content[section.BeginOffset() : section.EndOffset()]))
    return found
