"""The model as objects."""
