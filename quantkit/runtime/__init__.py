"""Running model files in worker processes."""
