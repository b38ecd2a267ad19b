"""Samples, the runtimes and statistics. Knows model files and their ports, never the graph."""
