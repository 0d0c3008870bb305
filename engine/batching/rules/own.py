"""Our own operators, each of which says in its record how it mixes values."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.batching.alignment import broadcast, refuse_rows_on
from engine.batching.rules.movement import transposed
from engine.batching.rules.products import matrix_product
from engine.batching.site import Site, counted_from_front, each
from engine.batching.values import Value
from engine.ir import traits
from engine.ir.operators import OWN_OPERATORS


@dataclass(frozen=True)
class _Mixing:
    site: Site

    def input(self, slot: int) -> Value:
        return self.site.data(slot)

    def transposed(self, tensor: Value, order: Sequence[int]) -> Value:
        return transposed(tensor, order)

    def product(self, left: Value, right: Value) -> Value:
        return matrix_product(self.site, left, right)

    def joined(self, tensor: Value, *slots: int) -> Value:
        return broadcast(self.site, [tensor, *map(self.input, filter(self.site.has, slots))])

    def across(self, tensor: Value, first_axis: int) -> Value:
        refuse_rows_on(tensor, range(counted_from_front(first_axis, tensor.rank), tensor.rank))
        return Value(tensor.dims, tensor.rows)


def _own(site: Site) -> Value:
    result: Value = OWN_OPERATORS[site.layer.kind].mixes(_Mixing(site), site.layer)
    return result


RULES = each(traits.FUSED, _own)
