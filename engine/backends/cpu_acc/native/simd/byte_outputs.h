// The last stage of an int8 Conv's product, to floats and to the next Conv's bytes:
//     out = clamp(sums * column's scale + bias + residual);  byte = round(out * column's factor) - lowest
#pragma once

#include "byte_coding.h"
#include "product_kernel.h"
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

    template <int kNV>
    ALWAYS_INLINE void write(const Vec (&x)[kNV], const Vec (&factors)[kNV], uint8_t* out,
                             int64_t lanes = kLanes) {
        Vec rounded[kNV];
        for_tile<1, kNV>(TILE_BODY(, v) {
            Vec sum = offset_;
            multiply_add(x[v], factors[v], sum);
            rounded[v] = sum;
        });
        if (saturates_)
            for_tile<1, kNV>(TILE_BODY(, v) {
                rounded[v] = at_most(at_least(rounded[v], splat(kByteRounder)), splat(kByteRounder + 255));
            });
        Bits words[kNV];
        for_tile<1, kNV>(TILE_BODY(, v) { seen_ |= words[v] = Bits(rounded[v]) ^ key_; });
        store_bytes(words, out, lanes);
    }

    ALWAYS_INLINE bool all_fitted() const { return !any_lane(Ints(seen_) >> 8 != 0); }

  private:
    template <int kNV>
    static ALWAYS_INLINE void store_bytes(const Bits (&words)[kNV], uint8_t* out, int64_t lanes) {
        using Bytes = uint8_t __attribute__((vector_size(kLanes)));
#if defined(__AVX512F__)
        if (kNV == 1) return store(Bytes(_mm512_cvtepi32_epi8(__m512i(words[0]))), out, lanes);
        const auto pair = [&](int v) __attribute__((always_inline)) {
            return _mm512_packus_epi32(__m512i(words[v % kNV]), __m512i(words[(v + 1) % kNV]));
        };
        // Packing works within each 128 bits, which the permutation undoes.
        const Vec bytes = shuffle(Vec(_mm512_packus_epi16(pair(0), pair(2))),
                                  Ints{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15});
        __builtin_memcpy(out, &bytes, kNV * kLanes);
#else
        for_tile<1, kNV>(TILE_BODY(, v) {
            store(__builtin_convertvector(shorten(Ints(words[v])), Bytes), out + v * kLanes, lanes);
        });
#endif
    }

    Vec offset_;
    Bits key_, seen_{};
    bool saturates_;
};

enum class Residual { None, Plain, OnGrids };

// The stages and the rounding are those of `finish`, so the bytes are those that its outputs would give.
// Returns whether they fitted.
template <class Format, int kPanels, Residual kResidual>
bool finish_bytes(const Product& product, const ByteOutput& output, int64_t first_row, int64_t rows,
                  int64_t first_column, const float* sums) {
    using Stored = typename Format::Stored;
    constexpr int kNV = kPanels * kVectors;
    const auto [kind, alpha, beta, gates] = product.activation;
    const bool clips = kind == Unary::Clip;
    const Vec floor = splat(clips ? alpha : kind == Unary::Relu ? 0 : -kInfinity), ceiling = splat(beta);
    const auto* residual = static_cast<const Stored*>(product.residual);
    auto* floats = output.keeps_floats ? static_cast<Stored*>(product.out) : nullptr;
    uint8_t* bytes = output.bytes;
    Vec scales[kNV], bias[kNV], factors[kNV];
    for_tile<1, kNV>(TILE_BODY(, v) {
        const int64_t column = first_column + v * kLanes;
        scales[v] = load(product.column_scales + column);
        bias[v] = product.bias ? load(product.bias + column) : -Vec{};
        factors[v] = bytes ? load(output.coding.factors + column) : Vec{};
    });

    ByteCoder coder(output.coding);
    constexpr Grid kUnused[3] = {};
    const GridSum add(kResidual == Residual::OnGrids ? product.sum_grids : kUnused);
    // A shallow tile is over before its own lines could arrive, so those of the next call are asked for.
    // For a lone panel, multiply_strip does that.
    const int64_t stride = product.out_stride, later = rows * stride;
    for (int64_t place = first_row * stride + first_column; rows > 0;
         --rows, sums += kPanelWidth, place += stride) {
        Vec x[kNV];
        for_tile<1, kNV>(TILE_BODY(, v) {
            const int64_t at = place + v * kLanes;
            if (kPanels > 1 && kResidual != Residual::None) __builtin_prefetch(residual + at + later);
            x[v] = load(sums + v / kVectors * kSumsPerPanel + v % kVectors * kLanes) * scales[v] + bias[v];
            if constexpr (kResidual == Residual::OnGrids) x[v] = add(x[v], load(residual + at));
            if (kResidual == Residual::Plain)
                x[v] = Format::round(x[v]) + Format::widen(load<typename Format::Packed>(residual + at));
            x[v] = at_least(x[v], floor);
        });
        if (clips) for_tile<1, kNV>(TILE_BODY(, v) { x[v] = at_most(x[v], ceiling); });
        if (floats)
            for_tile<1, kNV>(TILE_BODY(, v) {
                const int64_t at = place + v * kLanes;
                if (kPanels > 1 && kResidual == Residual::None) __builtin_prefetch(floats + at + later, 1);
                store(Format::narrow(x[v]), floats + at);
            });
        if (!bytes) continue;
        for_tile<1, kNV>(TILE_BODY(, v) { x[v] = Format::widen(Format::narrow(x[v])); });
        coder.write(x, factors, bytes + place);
    }
    return coder.all_fitted();
}

template <class Format, int kPanels>
auto byte_finisher(const Product& product) {
    if constexpr (__is_same(Format, Float32))
        if (product.sum_grids) return &finish_bytes<Format, kPanels, Residual::OnGrids>;
    return product.residual ? &finish_bytes<Format, kPanels, Residual::Plain>
                            : &finish_bytes<Format, kPanels, Residual::None>;
}

}  // namespace
}  // namespace narrowcast
