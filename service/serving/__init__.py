"""Loaded networks, and the queues in front of them."""
