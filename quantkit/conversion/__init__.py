"""Turns a SavedModel or a Keras file into a float flatbuffer. Only a child process imports TensorFlow."""
