"""The models that a server is told to start with."""
