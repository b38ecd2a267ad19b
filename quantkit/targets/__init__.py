"""The runtimes and devices that a model can be written for.

A target is one file in this folder: a module that defines `TARGET`, or a profile in TOML. target.py says what a
target can state, and catalog.py finds the files.
"""
