"""Generating text with a decoder: its cache, the choice of each token, and the step that many sequences share."""
