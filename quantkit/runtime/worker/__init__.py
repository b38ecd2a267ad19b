"""The process that holds interpreters.

It may run in another environment, where quantkit is not installed: it imports only the standard library,
numpy, a runtime and, by relative imports, itself.
"""
