"""Looking inside a model: it gets extra ops that report on its own tensors, so the runtime does the arithmetic."""
