"""Fits a quantized model into a device's RAM and flash, by steps that change no output."""
