"""Operators that work along some axes, none of which may hold the rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from engine.batching.alignment import align, broadcast, refuse_rows_on, resized
from engine.batching.errors import Unproven
from engine.batching.site import COUNT_AS_VALUE, Rule, Site, each
from engine.batching.sizes import ONE, ZERO, product
from engine.batching.values import Value
from engine.ir import traits


def _along(axes: Callable[[Site, int], Sequence[int]]) -> Rule:
    """For an operator that keeps the shape. `axes` is given the rank."""

    def rule(site: Site) -> Value:
        value = site.data(0)
        refuse_rows_on(value, axes(site, value.rank))
        return Value(value.dims, value.rows)

    return rule


def _softmax_axes(site: Site, rank: int) -> Sequence[int]:
    return [site.axis(rank, -1)] if site.graph.opset >= 13 else range(site.axis(rank, 1), rank)


def _layer_normalization(site: Site) -> Value:
    result = broadcast(site, [site.data(slot) for slot in site.slots])
    refuse_rows_on(result, range(site.axis(result.rank, -1), result.rank))
    return result


def _skip_layer_normalization(site: Site) -> list[Value]:
    """Its outputs are the result, two statistics that only training fills in, and the sum."""
    result = broadcast(site, [site.data(0), site.data(1)])
    refuse_rows_on(result, [result.rank - 1])
    statistic = Value(None, flaw=Unproven("has statistics that the proof cannot follow", site.layer))
    return [result, statistic, statistic, result]


def _reduced(site: Site, value: Value, axes: Sequence[int]) -> Value:
    refuse_rows_on(value, axes)
    if site.attribute("keepdims", 1):
        return Value(tuple(ONE if axis in axes else size for axis, size in enumerate(value.dims)), value.rows)
    return align(site, [(value, range(value.rank))], [axis for axis in range(value.rank) if axis not in axes])


def _reduce(site: Site) -> Value:
    value = site.movable(0)
    axes = site.axes(1, value.rank) or range(0 if site.attribute("noop_with_empty_axes") else value.rank)
    if site.layer.kind == "ReduceProd" and value.sizes is not None and value.rank == len(axes) == 1:
        total = product(value.sizes.flat)
        return Value.of_sizes([total] if site.attribute("keepdims", 1) else total)
    return _reduced(site, site.data(0), axes)


def _arg_extreme(site: Site) -> Value:
    value = site.data(0)
    axis = site.axis(value.rank, 0)
    return replace(_reduced(site, value, [axis]), below=value.dims[axis])


def _top_k(site: Site) -> list[Value]:
    value = site.data(0)
    axis, [count] = site.axis(value.rank, -1), site.sizes(1, "k")
    if count.counts_rows:
        raise Unproven(COUNT_AS_VALUE)
    refuse_rows_on(value, [axis])
    dims = (*value.dims[:axis], count if count.sign == 1 else site.dimension(), *value.dims[axis + 1 :])
    return [Value(dims, value.rows)] * 2


def _pad(site: Site) -> Value:
    value, pads = site.data(0), site.sizes(1, "pads")
    axes = site.axes(3, value.rank) or range(value.rank)
    if len(pads) != 2 * len(axes) or any(size.counts_rows for size in pads):
        raise Unproven("pads by an amount that depends on the number of rows")
    return resized(
        site, value, [axis for at, axis in enumerate(axes) if pads[at :: len(axes)] != [ZERO, ZERO]]
    )


def _resize(site: Site) -> Value:
    value = site.data(0)
    axes = site.axes(4, value.rank) or range(value.rank)
    if sizes := site.sizes(3):
        kept = [axis for axis, size in zip(axes, sizes, strict=False) if size == value.dims[axis]]
        if any(size.counts_rows and axis not in kept for axis, size in zip(axes, sizes, strict=False)):
            raise Unproven("resizes to a size that depends on the number of rows")
    else:
        given = site.constant(2 if site.has(2) else 1)
        scales = site.attribute("scales", ()) if given is None else given.reshape(-1)
        kept = [axis for axis, scale in zip(axes, scales, strict=False) if scale == 1]
    if not _leaves_unscaled_axis_alone(site, value):
        raise Unproven("may read from neighbouring rows")
    return resized(site, value, [axis for axis in axes if axis not in kept])


def _leaves_unscaled_axis_alone(site: Site, value: Value) -> bool:
    transformation = site.attribute("coordinate_transformation_mode")
    rounds_down = site.attribute("nearest_mode", "round_prefer_floor").endswith("floor")
    # Kernels interpolate along every axis but an image's first, and a weight of 0 does not cancel an infinity.
    is_image = value.rank >= 4 and value.has_rows_on(0)
    is_nearest = site.attribute("mode", "nearest") == "nearest"
    return (
        (is_nearest or is_image)
        and site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
        and transformation != "tf_crop_and_resize"
        and (transformation != "tf_half_pixel_for_nn" or (is_nearest and rounds_down))
    )


def _dft(site: Site) -> Value:
    value = site.data(0)
    axes = site.axes(2, value.rank, "axis") or [1 if site.graph.opset < 20 else value.rank - 2]
    return resized(site, value, [*axes, value.rank - 1])


def _reverse_sequence(site: Site) -> Value:
    value, batch_axis = site.data(0), site.attribute("batch_axis", 1)
    refuse_rows_on(value, [site.attribute("time_axis", 0)])
    labels = range(value.rank)
    return align(site, [(value, labels), (site.data(1), [batch_axis])], labels, broadcasts=False)


RULES: dict[str, Rule] = {
    **each(traits.REDUCTIONS, _reduce),
    **each("ArgMax ArgMin", _arg_extreme),
    **each("CumProd CumSum", _along(lambda site, rank: site.axes(1, rank))),
    **each(traits.SOFTMAXES | {"Hardmax"}, _along(_softmax_axes)),
    **each("RMSNormalization SimplifiedLayerNormalization", _layer_normalization),
    **each("Resize Upsample", _resize),
    **each(
        "SkipLayerNormalization SkipSimplifiedLayerNormalization", _skip_layer_normalization, "com.microsoft"
    ),
    "DFT": _dft,
    "LpNormalization": _along(lambda site, rank: [site.axis(rank, -1)]),
    "MeanVarianceNormalization": _along(lambda site, rank: site.axes(1, rank) or [0, 2, 3]),
    "Pad": _pad,
    "ReverseSequence": _reverse_sequence,
    "TopK": _top_k,
    "Trilu": _along(lambda site, rank: [rank - 2, rank - 1]),
}
