"""Variants of a model that report on their own tensors, so the runtime does the heavy arithmetic."""
