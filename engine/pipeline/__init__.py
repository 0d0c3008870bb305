"""The way from an uploaded model to a network, and what is reported about the result."""
