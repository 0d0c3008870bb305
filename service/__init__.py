"""The HTTP service around the engine. Importing this package loads nothing."""
