"""Finds where a quantized model loses accuracy, and why, from the two files alone."""
