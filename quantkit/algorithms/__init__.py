"""The algorithms that make a quantized model more accurate. `efforts.py` lists them, and `improve.py` tries them."""
