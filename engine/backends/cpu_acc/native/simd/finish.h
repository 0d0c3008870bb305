// Turns a tile of sums into outputs: scales, bias, residual, activation, and rounding after each stage.
#pragma once

#include "simd/rows.h"

namespace narrowcast {
namespace {

template <class Format, bool kWholePanel>
bool finish(const Product& product, int64_t first_row, int64_t rows, int64_t first_column, float* tile) {
    using Stored = typename Format::Stored;
    const int64_t columns = kWholePanel ? kPanelWidth : product.columns - first_column;
    const int64_t stride = product.out_stride, origin = first_row * stride + first_column;
    const float *row_scales = product.row_scales, *scales = product.column_scales, *bias = product.bias;
    const auto* residual = static_cast<const Stored*>(product.residual);
    Stored* out = static_cast<Stored*>(product.out);
    // Relu commutes with rounding, so it needs no stage of its own.
    const Unary kind = product.activation.kind;
    const bool has_stage = kind != Unary::Identity && kind != Unary::Relu;
    const Vec floor = splat(kind == Unary::Relu ? 0 : -kInfinity);

    Ints overflowed{};
    const auto checked = [&](Vec x, int64_t lanes) __attribute__((always_inline)) {
        overflowed |= Format::overflows(first_lanes(x, lanes, 0));
        return x;
    };
    for (int64_t r = 0; r < rows; ++r)
        for_vectors(
            columns, VECTOR_BODY(c, lanes) {
                const int64_t place = origin + r * stride + c;
                Vec x = load(tile + r * kPanelWidth + c);
                if (row_scales) x *= row_scales[first_row + r];
                if (scales) x *= load(scales + first_column + c);
                if (bias) x += load(bias + first_column + c);
                if (residual)
                    x = Format::round(checked(x, lanes)) +
                        Format::widen(load<typename Format::Packed>(residual + place, lanes));
                x = at_least(checked(x, lanes), floor);
                if (has_stage)
                    store(Format::round(x), tile + r * kPanelWidth + c);
                else
                    store(Format::narrow(x), out + place, lanes);
            });
    if (!has_stage) return any_lane(overflowed);

    unary(product.activation, tile, tile, rows * kPanelWidth);
    for (int64_t r = 0; r < rows; ++r)
        for_vectors(
            columns, VECTOR_BODY(c, lanes) {
                store(Format::narrow(checked(load(tile + r * kPanelWidth + c), lanes)),
                      out + origin + r * stride + c, lanes);
            });
    return any_lane(overflowed);
}

ALWAYS_INLINE auto finisher(const Product& product, int64_t first_column) {
    return with_format(product.dtype, [&]<class Format>(Format) {
        return first_column + kPanelWidth <= product.columns ? finish<Format, true> : finish<Format, false>;
    });
}

}  // namespace
}  // namespace narrowcast
