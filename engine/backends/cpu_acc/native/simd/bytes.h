// Floats to the bytes of an int8 Conv's input: from memory, or straight from the sums of the Conv before it.
#pragma once

#include "simd/byte_outputs.h"

namespace narrowcast {
namespace {

bool to_bytes(const float* in, const ByteCoding& coding, uint8_t* out, int64_t count) {
    ByteCoder coder(coding);
    const float* factors = coding.factors;
    for_vectors(
        count, VECTOR_BODY(i, lanes) {
            coder.write({load(in + i, lanes)}, {load(factors + i, lanes)}, out + i, lanes);
        });
    return coder.all_fitted();
}

Extent extent(const float* in, const float* multipliers, int64_t count) {
    Vec below{}, above{}, zeros{};
    for_vectors(
        count, VECTOR_BODY(i, lanes) {
            const Vec x = load(in + i, lanes) * (multipliers ? load(multipliers + i, lanes) : splat(1));
            below = at_least(below, -x);
            above = at_least(above, x);
            zeros += x * 0;
        });
    const float zero = sum_of_lanes(zeros);
    return {zero - largest_lane(below), zero + largest_lane(above)};
}

bool finish_as_bytes(const Product& product, int64_t first_row, int64_t rows, int64_t first_column,
                     float* sums) {
    const ByteOutput& output = *static_cast<const ByteOutput*>(product.context);
    const auto finish =
        with_format(product.dtype, [&]<class Format>(Format) { return byte_finisher<Format, 1>(product); });
    if (!finish(product, output, first_row, rows, first_column, sums))
        for (int64_t image = first_row / output.rows_per_image;
             image * output.rows_per_image < first_row + rows; ++image)
            __atomic_store_n(output.misfits + image, 1, __ATOMIC_RELAXED);
    return false;
}

}  // namespace
}  // namespace narrowcast
