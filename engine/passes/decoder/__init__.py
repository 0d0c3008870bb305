"""Turns an exported decoder into its step: a graph over the new tokens of many sequences, with a paged cache.

One token is followed through the model, and each layer is written again for [tokens, width]. Only layers that treat
each token alone can be written, and `CachedAttention`, which keeps to a token's own sequence. So sequences stay apart
by construction.
"""

from engine.passes.decoder.ports import Ports
from engine.passes.decoder.rows import NotFollowed
from engine.passes.decoder.tracing import trace_step

__all__ = ["NotFollowed", "Ports", "trace_step"]
