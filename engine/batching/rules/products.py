"""Matrix products, attention and recurrent layers."""

from collections import Counter
from collections.abc import Hashable, Sequence

from engine.batching.alignment import Operand, align, broadcast, from_the_end
from engine.batching.errors import Unproven
from engine.batching.rules.movement import transposed
from engine.batching.site import Rule, Site, each
from engine.batching.values import Value
from engine.ir import traits


def matrix_product(site: Site, left: Value, right: Value) -> Value:
    stacks = from_the_end(max(left.rank, right.rank) - 2)
    height, width = ["height"] * (left.rank > 1), ["width"] * (right.rank > 1)
    operands = [
        (left, [*from_the_end(left.rank - 2), *height, "depth"]),
        (right, [*from_the_end(right.rank - 2), "depth", *width]),
    ]
    return align(site, operands, [*stacks, *height, *width])


def _swapped(value: Value, wanted: int) -> Value:
    rank = value.rank
    return transposed(value, [*range(rank - 2), rank - 1, rank - 2]) if wanted and rank > 1 else value


def _plus(site: Site, value: Value, slot: int) -> Value:
    return broadcast(site, [value, site.data(slot)]) if site.has(slot) else value


def _gemm(site: Site) -> Value:
    if site.attribute("transBatchA") or site.attribute("transBatchB"):
        raise Unproven("moves its stack axes, which the proof does not follow")
    left, right = (
        _swapped(site.data(slot), site.attribute(f"trans{name}")) for slot, name in enumerate("AB")
    )
    return _plus(site, matrix_product(site, left, right), 2)


def _quantized_product(right_slot: int, *left_parameters: int) -> Rule:
    def rule(site: Site) -> Value:
        for slot in left_parameters:
            if site.has(slot) and any(size.number != 1 for size in site.shared(slot).dims):
                raise Unproven("has a scale or zero point for each row of a matrix")
        return matrix_product(site, site.data(0), site.shared(right_slot))

    return rule


def _packed_weights(site: Site) -> Value:
    value = site.data(0)
    stacks = from_the_end(value.rank - 1)
    return align(site, [(value, [*stacks, "depth"])], [*stacks, "width"])


def _einsum(site: Site) -> Value:
    values = [site.data(slot) for slot in site.slots]
    left, arrow, result = site.attribute("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(values):
        raise Unproven("has an equation that does not match its inputs")
    elided = [value.rank - len(term.replace("...", "")) for value, term in zip(values, terms, strict=True)]
    if not arrow:
        letters = Counter(filter(str.isalpha, left))
        result = "..." + "".join(sorted(letter for letter, count in letters.items() if count == 1))
    operands = list(zip(values, map(_subscripts, terms, elided), strict=True))
    return align(site, operands, _subscripts(result, max(elided)))


def _subscripts(term: str, elided: int) -> list[Hashable]:
    before, dots, after = term.partition("...")
    return [*before, *from_the_end(elided if dots else 0), *after]


def _recurrent(site: Site) -> list[Value]:
    # Batch, direction, hidden, input, and time. The results' hidden and time axes are H and T, as they interact.
    batch_first = site.attribute("layout", 0)
    steps, state = ("bti", "bdh") if batch_first else ("tbi", "dbh")
    results: Sequence[str] = ("bTDH", "bDH", "bDH") if batch_first else ("TDbH", "DbH", "DbH")
    inputs = {0: steps, 4: "b", 5: state, 6: state}
    operands: list[Operand] = [(site.data(slot), labels) for slot, labels in inputs.items() if site.has(slot)]
    return [
        align(site, operands, list(labels), broadcasts=False, output=output)
        for output, labels in enumerate(results[: len(site.layer.outputs)])
    ]


RULES: dict[str, Rule] = {
    **each(traits.RECURRENT, _recurrent),
    **each("Gemm MatMul com.microsoft.FusedGemm com.microsoft.FusedMatMul", _gemm),
    "Einsum": _einsum,
    "MatMulInteger": _quantized_product(1, 2),
    "QLinearMatMul": _quantized_product(3, 1, 2, 6, 7),
    "com.microsoft.CDist": lambda site: matrix_product(site, site.data(0), _swapped(site.data(1), True)),
    "com.microsoft.MatMulIntegerToFloat": _quantized_product(1, 2, 4),
    "com.microsoft.MatMulNBits": _packed_weights,
}
