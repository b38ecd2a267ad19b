"""Models as the schema module reads and writes them, with none of quantkit's checks."""

import flatbuffers
from ai_edge_litert import schema_py_generated as schema


def flat(content):
    return schema.ModelT.InitFromPackedBuf(bytearray(content), 0)


def repacked(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


class Shared:
    """A table that is written once, however often it is listed."""

    def __init__(self, table):
        self._table, self._offset = table, None

    def Pack(self, builder):
        self._offset = self._offset or self._table.Pack(builder)
        return self._offset
