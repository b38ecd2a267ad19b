"""The runtimes and devices that a model can be written for."""
