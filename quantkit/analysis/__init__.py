"""Finds what a graph contains, such as norms, gates and shared weights, and returns plain data. It changes nothing."""
