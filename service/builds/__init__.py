"""Turning uploads into cached networks, in child processes."""
