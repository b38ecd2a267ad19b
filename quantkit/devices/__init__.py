"""The real runtimes, and what a device needs to run a model."""
