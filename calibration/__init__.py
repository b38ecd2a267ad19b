"""What calibrates: observers of a model's tensors, the pass that collects them, ranges and the statistics file."""
