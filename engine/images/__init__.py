"""Images as a model's input: decoding them, and bringing them to its size."""
