"""Accuracy, time and memory. Run the modules from the repository root with `python -m`."""
