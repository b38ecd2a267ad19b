"""Object detectors: how their outputs are laid out, and how their detections are decoded, paired and scored."""
