// Floats to the bytes of an int8 Conv's input: from memory, or straight from the sums of the Conv before it.
#pragma once

#include "byte_coding.h"
#include "simd/formats.h"
#include "simd/grid_sum.h"

namespace narrowcast {
namespace {

class ByteCoder {
  public:
    ALWAYS_INLINE explicit ByteCoder(const ByteCoding& coding)
        : offset_(splat(kByteRounder - coding.lowest)),
          key_(Bits(splat(kByteRounder)) | (coding.is_signed ? 0x80 : 0)),
          saturates_(coding.saturates) {}

    ALWAYS_INLINE void write(Vec x, Vec factors, uint8_t* out, int64_t lanes = kLanes) {
        using Bytes = uint8_t __attribute__((vector_size(kLanes)));
        Vec rounded = offset_;
        multiply_add(x, factors, rounded);
        if (saturates_) rounded = at_most(at_least(rounded, splat(kByteRounder)), splat(kByteRounder + 255));
        const Bits byte = Bits(rounded) ^ key_;
        seen_ |= byte;
#if defined(__AVX512F__)
        store(Bytes(_mm512_cvtepi32_epi8(__m512i(byte))), out, lanes);
#else
        store(__builtin_convertvector(shorten(Ints(byte)), Bytes), out, lanes);
#endif
    }

    ALWAYS_INLINE bool all_fitted() const { return !any_lane(Ints(seen_) >> 8 != 0); }

  private:
    Vec offset_;
    Bits key_, seen_{};
    bool saturates_;
};

bool to_bytes(const float* in, const ByteCoding& coding, uint8_t* out, int64_t count) {
    ByteCoder coder(coding);
    const float* factors = coding.factors;
    for_vectors(
        count, VECTOR_BODY(i, lanes) {
            coder.write(load(in + i, lanes), load(factors + i, lanes), out + i, lanes);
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

enum class Residual { None, Plain, OnGrids };

// The stages and the rounding are those of `finish`, so the bytes are those that its outputs would give.
template <class Format, Residual kResidual>
bool finish_bytes(const Product& product, int64_t first_row, int64_t rows, int64_t first_column,
                  float* sums) {
    using Stored = typename Format::Stored;
    const ByteOutput& output = *static_cast<const ByteOutput*>(product.context);
    const auto [kind, alpha, beta, gates] = product.activation;
    const bool clips = kind == Unary::Clip, keeps_floats = output.keeps_floats;
    const Vec floor = splat(clips ? alpha : kind == Unary::Relu ? 0 : -kInfinity), ceiling = splat(beta);
    Vec scales[kVectors], bias[kVectors], factors[kVectors];
    for (int v = 0; v < kVectors; ++v) {
        const int64_t column = first_column + v * kLanes;
        scales[v] = load(product.column_scales + column);
        bias[v] = product.bias ? load(product.bias + column) : -Vec{};
        factors[v] = output.bytes ? load(output.coding.factors + column) : Vec{};
    }

    ByteCoder coder(output.coding);
    constexpr Grid kUnused[3] = {};
    const GridSum add(kResidual == Residual::OnGrids ? product.sum_grids : kUnused);
    const auto* residual = static_cast<const Stored*>(product.residual);
    auto* floats = static_cast<Stored*>(product.out);
    uint8_t* bytes = output.bytes;
    const int64_t stride = product.out_stride;
    int64_t place = first_row * stride + first_column;
    for (const float* end = sums + rows * kPanelWidth; sums < end; sums += kPanelWidth, place += stride)
        for_tile<1>(TILE_BODY(, v) {
            const int64_t at = place + v * kLanes;
            Vec x = load(sums + v * kLanes) * scales[v] + bias[v];
            if constexpr (kResidual == Residual::OnGrids) x = add(x, load(residual + at));
            if (kResidual == Residual::Plain)
                x = Format::round(x) + Format::widen(load<typename Format::Packed>(residual + at));
            x = at_least(x, floor);
            const auto stored = Format::narrow(clips ? at_most(x, ceiling) : x);
            if (keeps_floats) store(stored, floats + at);
            if (bytes) coder.write(Format::widen(stored), factors[v], bytes + at);
        });
    if (!coder.all_fitted())
        for (int64_t image = first_row / output.rows_per_image;
             image * output.rows_per_image < first_row + rows; ++image)
            __atomic_store_n(output.misfits + image, 1, __ATOMIC_RELAXED);
    return false;
}

bool finish_as_bytes(const Product& product, int64_t first_row, int64_t rows, int64_t first_column,
                     float* sums) {
    if (product.sum_grids)
        return finish_bytes<Float32, Residual::OnGrids>(product, first_row, rows, first_column, sums);
    const auto chosen = with_format(product.dtype, [&]<class Format>(Format) {
        return product.residual ? finish_bytes<Format, Residual::Plain>
                                : finish_bytes<Format, Residual::None>;
    });
    return chosen(product, first_row, rows, first_column, sums);
}

}  // namespace
}  // namespace narrowcast
