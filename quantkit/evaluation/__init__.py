"""Measures a quantized model against the float one."""
