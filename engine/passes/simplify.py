"""Turns what an exporter wrote into the layers that it meant, without changing the answer."""

from engine.ir.graph import Graph
from engine.passes.attention import match_attention
from engine.passes.bodies import share_constants
from engine.passes.conv_folding import (
    match_batch_norm_after_conv,
    match_bias_after_conv,
    match_pad_before_conv,
)
from engine.passes.early_selection import select_early
from engine.passes.folding import fold
from engine.passes.fully_connected import (
    match_activation_after_reshape,
    match_fully_connected,
    match_rounded_rows,
)
from engine.passes.gelu import match_gelu
from engine.passes.layer_norm import match_layer_norm
from engine.passes.patterns import rewrite
from engine.passes.ready_made.stored_weights import store_weights

# Attention comes before FullyConnected, which would otherwise claim its products.
_MATCHERS = (
    match_rounded_rows,
    match_layer_norm,
    match_gelu,
    match_attention,
    match_fully_connected,
    match_activation_after_reshape,
    match_bias_after_conv,
    match_batch_norm_after_conv,
    match_pad_before_conv,
)


def simplify(graph: Graph) -> Graph:
    if graph.opset < 7:  # Broadcasting had other rules then.
        return graph.pruned()
    return share_constants(_fuse(fold(graph)))


def _fuse(graph: Graph) -> Graph:
    for matcher in _MATCHERS:
        graph = rewrite(graph, matcher)
    return select_early(store_weights(graph)).map_bodies(_fuse)
