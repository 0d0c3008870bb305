// "short_sums": an int8 product for AVX2 that keeps its sums in 16 bits wherever it can prove that they fit.
//
// The byte multiply gives 16-bit lanes, two to a column, and widening each costs half as much again. So a
// block of 32 values of K is summed in 16 bits and widened once. A lane may wrap on its way: only its last
// value must fit. That is at most |q| * |weights|, the Euclidean lengths of its 16 terms (Cauchy-Schwarz).
// A block that fails this test is widened line by line, to the same sums.
//
//     row:   | bytes: 32 for each block | squared length of q: an int32 for each block |
//     panel: | Block | Block | ... | a Bound for each block |
//     Block: | minus each lane's total | line 0 | ... | line 7 |    A line is `Interleaved`, with kKR = 4.
#pragma once

#include "products/byte_windows.h"

namespace narrowcast {
namespace {

class ShortSums {
  public:
    static int64_t panel_bytes(int64_t depth) {
        return padded(blocks_in(depth) * (sizeof(Block) + sizeof(Bound)) + sizeof(Ints), 64);
    }

    static void pack(const Weights& weights, void* panel) {
        const int64_t count = blocks_in(weights.depth);
        auto* blocks = static_cast<Block*>(panel);
        __builtin_memset(panel, 0, panel_bytes(weights.depth));
        for_weights<int8_t>(weights, 1, [=](uint64_t k, int column, int8_t weight) {
            blocks[k / kByteBlock].lines[k % kByteBlock / 4][column * 2 + k / 2 % 2][k % 2] = weight;
        });
        for (int64_t index = 0; index < count; ++index)
            reinterpret_cast<Bound*>(blocks + count)[index] = sum_up(blocks[index]);
    }

    static int64_t row_bytes(int64_t depth) {
        return padded(blocks_in(depth) * (kByteBlock + sizeof(int32_t)), kByteBlock);
    }

    static RowScale quantize_row(const FloatRow& in, void* row) {
        const RowScale found = PairedQuads::quantize_row(in, row);
        const int64_t depth = in.depth;
        auto* bytes = static_cast<uint8_t*>(row);
        const int64_t end = padded(depth, kByteBlock);
        for (int64_t k = depth; k < end; ++k) bytes[k] = uint8_t(found.zero_point);
        measure(bytes, blocks_in(depth), found.zero_point, reinterpret_cast<int32_t*>(bytes + end));
        return found;
    }

    // For each block, the larger of its two lanes' squared lengths.
    static void measure(const uint8_t* bytes, int64_t blocks, int32_t zero_point, int32_t* lengths) {
        using Words = WidenedQuads::Signed;
        const auto squares = [&](int64_t block) __attribute__((always_inline)) {
            // Pairs 0, 2, 4 and so on go to the lower half, and the others to the upper.
            const __m256i order = _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15, 0, 1,
                                                   4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
            const auto own = __m256i(load<Ints>(bytes + (block < blocks ? block : 0) * kByteBlock));
            const auto lanes = WordHalves(_mm256_permute4x64_epi64(_mm256_shuffle_epi8(own, order), 0xd8));
            const auto even = Ints(Words(lanes & 0xff) - int16_t(zero_point));
            const auto odd = Ints(Words(lanes >> 8) - int16_t(zero_point));
            return __m256i(dot_pairs(even, even) + dot_pairs(odd, odd));
        };
        for (int64_t first = 0; first < blocks; first += 4) {
            const __m256i both = _mm256_hadd_epi32(_mm256_hadd_epi32(squares(first), squares(first + 1)),
                                                   _mm256_hadd_epi32(squares(first + 2), squares(first + 3)));
            const __m128i four =
                _mm_max_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
            const __m128i wanted =
                _mm_cmpgt_epi32(_mm_set1_epi32(int(blocks - first)), _mm_setr_epi32(0, 1, 2, 3));
            if (first + 4 <= blocks)
                _mm_storeu_si128(reinterpret_cast<__m128i*>(lengths + first), four);
            else
                _mm_maskstore_epi32(lengths + first, wanted, four);
        }
    }

    template <int kMR, int kNV>
    static void sum(const Product& product, const Tile& tile) {
        if (product.zero_points || product.zero_point) return sum_blocks<kMR, true>(product, tile);
        sum_blocks<kMR, false>(product, tile);
    }

  protected:
    static constexpr int kLines = kByteBlock / 4, kPanelLanes = 2 * kPanelWidth;

    struct Block {
        int16_t negated_totals[kPanelLanes];
        int8_t lines[kLines][kPanelLanes][2];
    };

    // The largest squared length of q whose sums surely fit. It is negated if the weights have a pair
    // that could saturate the byte multiply.
    using Bound = int32_t;

    static constexpr int64_t blocks_in(int64_t depth) { return (depth + kByteBlock - 1) / kByteBlock; }

    static Bound sum_up(Block& block) {
        int32_t longest = 1, largest_pair = 0;
        for (int lane = 0; lane < kPanelLanes; ++lane) {
            int32_t squares = 0;
            for (const auto& line : block.lines) {
                const auto [first, second] = line[lane];
                block.negated_totals[lane] -= first + second;
                squares += first * first + second * second;
                if (__builtin_abs(first + second) > largest_pair)
                    largest_pair = __builtin_abs(first + second);
            }
            if (squares > longest) longest = squares;
        }
        return INT16_MAX * INT16_MAX / (largest_pair <= kPairedWindows.largest_pair ? longest : -longest);
    }

    // Without kHasZeroPoints the zero point is 0, so there is nothing to subtract.
    template <int kMR, bool kHasZeroPoints>
    static ALWAYS_INLINE void sum_blocks(const Product& product, const Tile& tile) {
        const int64_t per_tap = blocks_in(product.depth);
        const auto* blocks = reinterpret_cast<const Block*>(tile.panel);
        const auto* bounds = reinterpret_cast<const Bound*>(blocks + per_tap * product.taps);
        const uint32_t* rows[kMR];
        find_rows(product, tile, rows);
        const int32_t* lengths[kMR];
        WordHalves zero_points[kMR];
        for_tile<kMR, 1>(TILE_BODY(r, ) {
            const uint64_t word = rows[r] - static_cast<const uint32_t*>(product.rows);
            lengths[r] = product.block_lengths ? product.block_lengths + word / kLines
                                               : reinterpret_cast<const int32_t*>(rows[r] + per_tap * kLines);
            zero_points[r] = WordHalves{} + uint16_t(zero_point_of(product, tile, r));
        });
        // The 16-bit sums fill the registers, so the 32-bit ones stay in memory.
        auto* sums = reinterpret_cast<Bits(*)[kVectors]>(tile.sums);
        for_tile<kMR>(TILE_BODY(r, v) { sums[r][v] = Bits{}; });

        const uint64_t pace = tile.pace * sizeof(Block) >> 8;
        uintptr_t ahead = tile.ahead;
        // A branch on each block's test would often be mispredicted, so all that pass go first.
        const auto each_block = [&](uint64_t chosen, auto add) __attribute__((always_inline)) {
            for (; chosen; chosen &= chosen - 1, ahead += pace) {
                for (uint64_t offset = 0; offset < pace; offset += 64)
                    __builtin_prefetch(reinterpret_cast<const void*>(ahead + offset), 0, 2);
                add(__builtin_ctzll(chosen));
                asm("" ::: "memory");
            }
        };
        for (int64_t tap = 0; tap < product.taps; ++tap) {
            int64_t first = product.tap_offsets ? uint64_t(product.tap_offsets[tap]) / kLines : 0;
            for (int64_t left = per_tap, count; left > 0; left -= count, first += count) {
                count = left < 64 ? left : 64;
                const uint64_t all = ~uint64_t{} >> (64 - count);
                const uint64_t failed = all & too_long<kHasZeroPoints>(lengths, first, bounds, count);
                each_block(all & ~failed, [&](int64_t index) __attribute__((always_inline)) {
                    add_short<kMR, kHasZeroPoints>(blocks[index], rows, (first + index) * kLines, zero_points,
                                                   sums);
                });
                each_block(failed, [&](int64_t index) __attribute__((always_inline)) {
                    add_failed(blocks[index], bounds[index], rows, (first + index) * kLines, zero_points,
                               sums);
                });
                blocks += count;
                bounds += count;
            }
        }
        for_tile<kMR>(TILE_BODY(r, v) { sums[r][v] = Bits(__builtin_convertvector(Ints(sums[r][v]), Vec)); });
    }

    // A bit for each block whose sums might not fit. It reads whole vectors of lengths and bounds.
    template <bool kHasZeroPoints, int kMR>
    static ALWAYS_INLINE uint64_t too_long(const int32_t* (&lengths)[kMR], int64_t first, const Bound* bounds,
                                           int64_t count) {
        uint64_t failed = 0;
        for (int64_t index = 0; index < count; index += kLanes) {
            Ints longest = load<Ints>(lengths[0] + first + index), bound = load<Ints>(bounds + index);
            for_tile<kMR - 1, 1>(TILE_BODY(r, ) {
                const Ints own = load<Ints>(lengths[r + 1] + first + index);
                longest = own > longest ? own : longest;
            });
            // With a zero point of 0 the bytes are q, so a lane that fits has no pair that saturates.
            if (!kHasZeroPoints) bound = bound < 0 ? -bound : bound;
            failed |= uint64_t(_mm256_movemask_ps(Vec(longest > bound))) << index;
        }
        return failed;
    }

    template <int kMR, bool kHasZeroPoints>
    static ALWAYS_INLINE void add_short(const Block& block, const uint32_t* (&rows)[kMR], int64_t word,
                                        const WordHalves (&zero_points)[kMR], Bits (*sums)[kVectors]) {
        WordHalves lanes[kMR][kVectors];
        if constexpr (kHasZeroPoints)
            for_tile<kMR>(TILE_BODY(r, v) {
                lanes[r][v] = zero_points[r] * load<WordHalves>(block.negated_totals + v * 2 * kLanes);
            });
        for_tile<kLines, 1>(TILE_BODY(line, ) {
            const Ints left = load<Ints>(block.lines[line]),
                       right = load<Ints>(block.lines[line] + 2 * kLanes);
            for_tile<kMR, 1>(TILE_BODY(r, ) {
                const Ints quad = splat_word(rows[r] + word + line);
                WordHalves low = dot_bytes(quad, left), high = dot_bytes(quad, right);
                if (kHasZeroPoints || line > 0) {
                    low += lanes[r][0];
                    high += lanes[r][1];
                }
                asm volatile("" : "+x"(low), "+x"(high));  // Or GCC reorders the sums, and spills them.
                lanes[r][0] = low;
                lanes[r][1] = high;
            });
        });
        for_tile<kMR>(TILE_BODY(r, v) { sums[r][v] += add_halves(lanes[r][v]); });
    }

    template <int kMR>
    static ALWAYS_INLINE void add_failed(const Block& block, Bound bound, const uint32_t* (&rows)[kMR],
                                         int64_t word, const WordHalves (&zero_points)[kMR],
                                         Bits (*sums)[kVectors]) {
        if (bound > 0) return add_long<PairedQuads>(block, rows, word, zero_points, sums);
        add_long<WidenedQuads>(block, rows, word, zero_points, sums);
    }

    template <class Dot, int kMR>
    static ALWAYS_INLINE void add_long(const Block& block, const uint32_t* (&rows)[kMR], int64_t word,
                                       const WordHalves (&zero_points)[kMR], Bits (*sums)[kVectors]) {
        Bits own[kMR][kVectors];
        for_tile<kMR>(TILE_BODY(r, v) {
            own[r][v] =
                Bits(dot_pairs(Ints(zero_points[r]), load<Ints>(block.negated_totals + v * 2 * kLanes)));
        });
#pragma GCC unroll 2
        for (int line = 0; line < kLines; ++line) {
            const Ints weights[] = {load<Ints>(block.lines[line]),
                                    load<Ints>(block.lines[line] + 2 * kLanes)};
            for_tile<kMR>(
                TILE_BODY(r, v) { Dot::add(splat_word(rows[r] + word + line), weights[v], own[r][v]); });
        }
        for_tile<kMR>(TILE_BODY(r, v) { sums[r][v] += own[r][v]; });
    }
};

}  // namespace
}  // namespace narrowcast
