"""Rewrites that let per-channel factors through gates and norms, and keep a variance within range."""
