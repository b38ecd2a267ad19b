"""Checks on a quantized model before anyone gets it."""
