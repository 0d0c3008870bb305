"""How each operator treats the rows. One that is not here stops the proof."""

from engine.batching.rules import (
    axes,
    classical,
    elementwise,
    indexing,
    items,
    movement,
    own,
    products,
    refusals,
    shapes,
)
from engine.batching.site import Rule

RULES: dict[str, Rule] = {
    kind: rule
    for family in (axes, classical, elementwise, indexing, items, movement, products, refusals, shapes, own)
    for kind, rule in family.RULES.items()
}
