// Short sums for a FullyConnected's usual case, from its rows to its outputs in one loop.
//
// A tile of a small model takes only some 700 cycles. Setting each one up, and finishing its sums in passes
// of their own, would add a tenth to that.
#pragma once

#include "products/short_sums.h"
#include "simd/functions.h"

namespace narrowcast {
namespace {

class ShortPanel : ShortSums {
  public:
    static void multiply(const Product& product, int64_t first_row, int64_t end_row, int64_t panel) {
        constexpr void (ShortPanel::* kByHeight[])(int64_t) = {&ShortPanel::run<1>, &ShortPanel::run<2>,
                                                               &ShortPanel::run<3>, &ShortPanel::run<4>,
                                                               &ShortPanel::run<kTallest>};
        const int64_t rows = end_row - first_row, tiles = (rows + kTallest - 1) / kTallest;
        const int64_t height = rows / tiles, taller = rows % tiles;
        ShortPanel own(product, first_row, panel, tiles);
        if (taller) (own.*kByHeight[height])(taller);
        (own.*kByHeight[height - 1])(tiles - taller);
        own.activate_held();
    }

  private:
    static constexpr int kTallest = 5, kHeldRows = 30;

    ShortPanel(const Product& product, int64_t first_row, int64_t panel, int64_t tiles)
        : product_(product),
          row_(first_row),
          column_(panel * kPanelWidth),
          panel_(reinterpret_cast<const Block*>(static_cast<const char*>(product.panels) +
                                                panel * product.panel_bytes)),
          ahead_(reinterpret_cast<uintptr_t>(panel_) + product.panel_bytes),
          pace_((sizeof(Block) + sizeof(Bound) + tiles - 1) / tiles) {
        for (int v = 0; v < kVectors; ++v) {
            const int64_t column = column_ + v * kLanes;
            scales_[v] = product.column_scales ? load(product.column_scales + column) : splat(1);
            bias_[v] = product.bias ? load(product.bias + column) : -Vec{};
        }
    }

    template <int kMR>
    void run(int64_t tiles) {
        const int64_t stride = product_.out_stride;
        while (tiles--) {
            const int64_t origin = row_ * stride + column_;
            float* out = static_cast<float*>(product_.out) + origin;
            const float* residual =
                product_.residual ? static_cast<const float*>(product_.residual) + origin : nullptr;
            for_tile<kMR, 1>(TILE_BODY(r, ) { __builtin_prefetch(out + r * stride, 1); });
            if (residual && residual != out)
                for_tile<kMR, 1>(TILE_BODY(r, ) { __builtin_prefetch(residual + r * stride); });

            Bits sums[kMR][kVectors];
            sum<kMR>(sums);
            Vec x[kMR][kVectors];
            for_tile<kMR>(TILE_BODY(r, v) {
                const Vec scaled =
                    __builtin_convertvector(Ints(sums[r][v]), Vec) * product_.row_scales[row_ + r];
                x[r][v] = unfused(scaled * scales_[v]) + bias_[v];
            });
            if (residual)
                for_tile<kMR>(TILE_BODY(r, v) { x[r][v] += load(residual + r * stride + v * kLanes); });
            row_ += kMR;
            if (product_.activation.kind == Unary::Gelu) {
                for_tile<kMR>(TILE_BODY(r, v) { held_[(held_rows_ + r) * kVectors + v] = x[r][v]; });
                if ((held_rows_ += kMR) >= kHeldRows) activate_held();
            } else {
                for_tile<kMR>(TILE_BODY(r, v) { store(x[r][v], out + r * stride + v * kLanes); });
            }
        }
    }

    template <int kMR>
    ALWAYS_INLINE void sum(Bits (*sums)[kVectors]) {
        Bits zero{};
        asm("" : "+x"(zero));  // Or GCC clears the sums with `rep stos`, which is slow to start.
        for_tile<kMR>(TILE_BODY(r, v) { sums[r][v] = zero; });
        asm("" : : "r"(sums) : "memory");  // There are too few registers to hold them.

        const int64_t count = blocks_in(product_.depth), stride = product_.row_stride;
        const Block* block = panel_;
        const auto* bounds = reinterpret_cast<const Bound*>(block + count);
        const uint32_t* rows[kMR];
        const int32_t* lengths[kMR];
        WordHalves zero_points[kMR];
        for_tile<kMR, 1>(TILE_BODY(r, ) {
            rows[r] = static_cast<const uint32_t*>(product_.rows) + (row_ + r) * stride;
            lengths[r] = reinterpret_cast<const int32_t*>(rows[r] + count * kLines);
            zero_points[r] = WordHalves{} + uint16_t(product_.zero_points[row_ + r]);
        });
        const uint64_t pace = pace_;
        uintptr_t ahead = ahead_;
        for (int64_t first = 0; first < count; first += 64) {
            const int64_t left = count - first < 64 ? count - first : 64;
            uint64_t failed = too_long<true>(lengths, first, bounds, left);
#pragma GCC unroll 1
            for (const Bound* end = bounds + left; bounds < end; ++bounds, ++block, failed >>= 1) {
                fetch(ahead, pace);
                if (__builtin_expect(!(failed & 1), 1))
                    add_short<kMR, true>(*block, rows, 0, zero_points, sums);
                else
                    add_failed(*block, *bounds, rows, 0, zero_points, sums);
                for_tile<kMR, 1>(TILE_BODY(r, ) {
                    const uint32_t* row = rows[r] + kLines;
                    asm("" : "+r"(row));  // Or GCC indexes the rows, which makes the loop slower.
                    rows[r] = row;
                });
                asm("" ::: "memory");
            }
        }
        ahead_ = ahead;
    }

    // A block's share of the next panel. With ten tiles or more, that is one cache line.
    static ALWAYS_INLINE void fetch(uintptr_t& ahead, uint64_t bytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
        if (__builtin_expect(bytes > 64, 0))
#pragma GCC unroll 1
            for (uint64_t offset = 64; offset < bytes; offset += 64)
                __builtin_prefetch(reinterpret_cast<const void*>(ahead + offset), 0, 2);
        ahead += bytes;
    }

    // Gelu is a long chain, which one tile has too few results to hide.
    __attribute__((noinline)) void activate_held() {
        const int64_t stride = product_.out_stride;
        float* out = static_cast<float*>(product_.out) + (row_ - held_rows_) * stride + column_;
        gelu_of_all(
            held_rows_ * kVectors, [&](uint64_t i) { return held_[i]; },
            [&](uint64_t i, Vec y) { store(y, out + i / kVectors * stride + i % kVectors * kLanes); });
        held_rows_ = 0;
    }

    const Product& product_;
    int64_t row_, column_;
    const Block* panel_;
    uintptr_t ahead_;
    uint64_t pace_;
    int64_t held_rows_ = 0;
    Vec scales_[kVectors], bias_[kVectors], held_[(kHeldRows + kTallest) * kVectors];
};

constexpr ProductKernel kShortSums = {
    .format = "short_sums",
    .weights = DType::Int8,
    .rows = DType::UInt8,
    .reads_windows = true,
    .panel_bytes = ShortSums::panel_bytes,
    .pack = ShortSums::pack,
    .row_bytes = ShortSums::row_bytes,
    .quantize_row = ShortSums::quantize_row,
    .measure_blocks = ShortSums::measure,
    .tiles = {tiles<ShortSums, 1, 1, 2, 3, 4, 5>()},
    .multiply_panel = ShortPanel::multiply,
    .convolve = convolve_by_panels,
};

}  // namespace
}  // namespace narrowcast
