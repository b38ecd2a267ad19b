"""The techniques that make a quantized model more accurate, and the order in which they are tried."""
