"""The model as objects, and its flatbuffer form."""
