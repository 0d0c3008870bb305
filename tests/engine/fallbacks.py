"""The optimizer survives its own faults by falling back, so a right answer alone does not show that it works."""

_SIGNS = (
    "served as it was written",
    "placed again",
    "on the samples it failed",
    "nothing narrower was found",
)


def fallbacks(network):
    """What the network says of each time that the optimizer gave up. test_fallbacks.py provokes every kind."""
    said = [*network.warnings, *(layer.reason or "" for layer in network.layers)]
    said += [layer.reason for layer in network.accuracy.raised]
    return [text for text in dict.fromkeys(said) if any(sign in text for sign in _SIGNS)]
