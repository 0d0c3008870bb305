// "int4_blocks" and "int8_blocks": rows and weights both have a scale for each block of 32 values of K, so an
// outlier coarsens only its own block. Within a block the products are summed as integers.
//     sums[m][n] += row_scale[m][b] * weight_scale[b][n] * (sum of rows[m][k] * weights[k][n] for k in block
//     b)
//
//     a row    | 32 signed bytes | float32 scale | int32 start | ... for each block
//     a panel  | 16 float16 scales for each block | the lines of block 0 | the lines of block 1 | ...
//
// A line has a 32-bit word for each column, with four values of K. With 4 bits, the next four are in the
// high halves of the same bytes. `pack` makes every scale 1, and the caller writes its own over them.
#pragma once

#include "products/tiles.h"
#include "simd/formats.h"

namespace narrowcast {
namespace {

using WideShorts = int16_t __attribute__((vector_size(4 * kLanes)));

// A way to add four products of bytes to each lane. It reads weights that are raised by kOffset.
struct WidenedBytes {
    static constexpr int kOffset = 0;
    static ALWAYS_INLINE Ints start(Ints first) { return first; }
    static ALWAYS_INLINE void add(Ints quad, Ints weights, Ints& sum) {
        const auto odd = [](Ints x) { return Ints(WideShorts(x) >> 8); };
        const auto even = [&](Ints x) { return odd(Ints(Bits(x) << 8)); };
        sum += dot_pairs(even(quad), even(weights)) + dot_pairs(odd(quad), odd(weights));
    }
    static ALWAYS_INLINE Ints total(Ints sum, Ints) { return sum; }
};

#if defined(__AVX2__)
// Half of a block's products, 16 * 15 * 127, fit in 16 bits.
struct NibbleProducts {
    static constexpr int kOffset = 0;
    static ALWAYS_INLINE Ints start(Ints) { return Ints{}; }
    static ALWAYS_INLINE void add(Ints quad, Ints weights, Ints& sum) {
        sum = Ints(in_order(Vec(WideShorts(sum) + WideShorts(dot_byte_pairs(weights, quad)))));
    }
    static ALWAYS_INLINE Ints total(Ints sum, Ints first) { return dot_pairs(sum, Ints{} + 0x10001) + first; }
};
#else
using NibbleProducts = WidenedBytes;
#endif

#if defined(__AVX2__) && !defined(__AVX512F__)
// With the weights' signs moved to the row, a pair is at most 2 * 128 * 127 and cannot saturate.
struct ByteProducts : WidenedBytes {
    static ALWAYS_INLINE void add(Ints quad, Ints weights, Ints& sum) {
        const Ints pairs = dot_byte_pairs(Ints(_mm256_abs_epi8(__m256i(weights))),
                                          Ints(_mm256_sign_epi8(__m256i(quad), __m256i(weights))));
        sum = Ints(in_order(Vec(sum + dot_pairs(pairs, Ints{} + 0x10001))));
    }
};
#else
using ByteProducts = WidenedBytes;
#endif

template <int kBits, class Dot>
struct ScaledBlocks {
    static constexpr int kOffset = kBits == 4 ? 8 : Dot::kOffset, kQuads = kScaledBlock / 4;
    static constexpr int kLineBytes = 4 * kPanelWidth, kBlockBytes = kScaledBlock * kPanelWidth * kBits / 8;
    static constexpr int kScaleBytes = 2 * kPanelWidth;

    struct RowBlock {
        int8_t values[kScaledBlock];
        float scale;
        int32_t start;  // What takes the weights' offset out of the sum.
    };

    static int64_t blocks(int64_t depth) { return padded(depth, kScaledBlock) / kScaledBlock; }
    static int64_t header_bytes(int64_t depth) { return padded(blocks(depth) * kScaleBytes, kLineBytes); }
    static int64_t panel_bytes(int64_t depth) { return header_bytes(depth) + blocks(depth) * kBlockBytes; }
    static int64_t row_bytes(int64_t depth) { return blocks(depth) * sizeof(RowBlock); }

    static ALWAYS_INLINE int64_t byte_of(uint64_t k, int column) {
        return k / (32 / kBits) * kLineBytes + 4 * column + k % 4;
    }
    static ALWAYS_INLINE int shift_of(uint64_t k) { return kBits == 4 ? k & 4 : 0; }

    static void pack(const Weights& weights, void* panel) {
        constexpr uint16_t kOne = 0x3c00;
        __builtin_memset(panel, 0, panel_bytes(weights.depth));
        for (int64_t index = 0; index < blocks(weights.depth) * kPanelWidth; ++index)
            static_cast<uint16_t*>(panel)[index] = kOne;
        uint8_t* lines = static_cast<uint8_t*>(panel) + header_bytes(weights.depth);
        for_weights<int8_t>(weights, kScaledBlock, [=](int64_t k, int column, int weight) {
            lines[byte_of(k, column)] |= ((weight + kOffset) & ((1 << kBits) - 1)) << shift_of(k);
        });
    }

    static void read_column(const char* panel, int64_t depth, int column, float* out) {
        const auto* lines = reinterpret_cast<const uint8_t*>(panel) + header_bytes(depth);
        for (int64_t first = 0; first < depth; first += kScaledBlock) {
            const auto* stored =
                reinterpret_cast<const uint16_t*>(panel + first / kScaledBlock * kScaleBytes);
            const float scale = Float16::widen(load<Halves>(stored + column, 1))[0];
            for (int64_t k = first; k < first + kScaledBlock && k < depth; ++k)
                out[k] =
                    scale * int8_t((lines[byte_of(k, column)] >> shift_of(k) & ((1 << kBits) - 1)) - kOffset);
        }
    }

    static RowScale quantize_row(const FloatRow& row, void* out) {
        using Bytes = int8_t __attribute__((vector_size(kLanes)));
        constexpr int kParts = kScaledBlock / kLanes;
        constexpr float kRounder = 0x1.8p23f;  // Adding it rounds to even.
        auto* block = static_cast<RowBlock*>(out);
        const auto quantize = [&](int64_t first, int64_t count) __attribute__((always_inline)) {
            Vec x[kParts] = {};
            Ints sizes{};  // As bits, so that infinity and NaN are the largest, and reach the scale.
            for_tile<1, kParts>(TILE_BODY(, v) {
                const int64_t at = first + v * kLanes, left = count - v * kLanes;
                const int64_t lanes = left < kLanes ? left : kLanes;
                if (lanes <= 0) return;
                x[v] = load(row.values + at, lanes);
                if (row.multipliers) x[v] *= load(row.multipliers + at, lanes);
                sizes = Ints(magnitude(x[v])) > sizes ? Ints(magnitude(x[v])) : sizes;
            });
            const float peak =
                across_lanes(Vec(sizes), [](Vec a, Vec b) { return Ints(a) > Ints(b) ? a : b; });
            const bool is_usable = peak > 1e-30f && peak < kInfinity;
            const float factor = is_usable ? 127.0f / peak : 0;
            Vec total{};
            for_tile<1, kParts>(TILE_BODY(, v) {
                const Vec steps = is_usable ? (x[v] * factor + kRounder) - kRounder : Vec{};
                total += steps;
                const Bytes bytes = __builtin_convertvector(__builtin_convertvector(steps, Ints), Bytes);
                __builtin_memcpy(block->values + v * kLanes, &bytes, kLanes);
            });
            block->scale = peak / 127.0f;
            block++->start = kOffset ? -kOffset * int32_t(sum_of_lanes(total)) : 0;
        };
        int64_t first = 0;
        for (; first + kScaledBlock <= row.depth; first += kScaledBlock) quantize(first, kScaledBlock);
        if (first < row.depth) quantize(first, row.depth - first);
        return {1, 0};
    }

    template <int kMR, int kNV>
    static void sum(const Product& product, const Tile& tile) {
        const RowBlock* rows[kMR];
        find_rows(product, tile, rows);
        Streams<kNV, kBlockBytes + kScaleBytes> streams(tile);
        const Streams<kNV, kScaleBytes> header(tile);
        streams.advance(header_bytes(product.depth));
        Vec sums[kMR][kNV] = {};
        for (int64_t b = 0, end = blocks(product.depth); b < end; ++b, streams.advance(kBlockBytes)) {
            streams.fetch_ahead();
            Ints exact[kMR][kNV];
            for_tile<kMR, kNV>(TILE_BODY(r, v) { exact[r][v] = Dot::start(splat_word(&rows[r][b].start)); });
            for_tile<kQuads, 1>(TILE_BODY(quad, ) {
                Ints weights[kNV];
                for_tile<1, kNV>(TILE_BODY(, v) {
                    const Ints words = streams.words(v, quad * kBits / 8 * kLineBytes);
                    weights[v] = kBits == 8 ? words : Ints(Bits(words) >> 4 * (quad % 2)) & 0x0f0f0f0f;
                });
                for_tile<kMR, kNV>(TILE_BODY(r, v) {
                    Ints sum = exact[r][v];  // GCC keeps an array in memory if assembly names its elements.
                    Dot::add(splat_word(rows[r][b].values + 4 * quad), weights[v], sum);
                    exact[r][v] = sum;
                });
            });
            Vec scales[kNV];
            for_tile<1, kNV>(TILE_BODY(, v) {
                scales[v] = Float16::widen(
                    load<Halves>(header.line(v) + b * kScaleBytes + v % kVectors * sizeof(Halves)));
            });
            for_tile<kMR, kNV>(TILE_BODY(r, v) {
                const Ints whole = Dot::total(exact[r][v], splat_word(&rows[r][b].start));
                Vec sum = sums[r][v];
                multiply_add(__builtin_convertvector(whole, Vec), scales[v] * rows[r][b].scale, sum);
                sums[r][v] = sum;
            });
        }
        store_sums(sums, tile);
    }
};

template <int kBits, class Dot>
constexpr ProductKernel scaled_blocks() {
    using Tiles = ScaledBlocks<kBits, Dot>;
    ProductKernel kernel = {.format = kBits == 4 ? "int4_blocks" : "int8_blocks",
                            .weights = DType::Int8,
                            .weight_bits = kBits,
                            .rows = DType::Int32,
                            .scales_blocks = true,
                            .panel_bytes = Tiles::panel_bytes,
                            .pack = Tiles::pack,
                            .row_bytes = Tiles::row_bytes,
                            .quantize_row = Tiles::quantize_row};
    kernel.read_column = Tiles::read_column;
    // Each sum takes two registers: the block's integers, and the float so far.
    if constexpr (kLanes == 16) {
        kernel.tiles[0] = tiles<Tiles, 1, 4>();
        kernel.tiles[1] = tiles<Tiles, 2, 1, 4>();
        kernel.tiles[2] = tiles<Tiles, 3, 1, 2, 4>();
    } else if constexpr (kLanes == 8) {
        kernel.tiles[0] = tiles<Tiles, 1, 1, 2, 4>();
    } else {
        kernel.tiles[0] = tiles<Tiles, 1, 1, 2>();
    }
    return kernel;
}

}  // namespace
}  // namespace narrowcast
