"""Reads the user's data, and turns it into samples that fit a model.

`feed` is the way in. `sources` picks a reader for what was given (photos, audio, arrays, tables or Python objects),
and each reader gives `records`, with `labels` or `photo_labels`. `selection` chooses among the records, and `binding`
checks them against the model's inputs and makes them samples. `store` keeps some samples for later steps.
"""
