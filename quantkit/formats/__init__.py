"""All that knows a file format: .tflite in and out, SavedModel and Keras in, C arrays out."""
