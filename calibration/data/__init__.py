"""From what users have to samples that fit a model: readers give records, and binding gives samples."""
