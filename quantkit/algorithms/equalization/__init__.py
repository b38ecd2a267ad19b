"""Channel equalization. `algorithm.py` has the method, and the other files its parts."""
