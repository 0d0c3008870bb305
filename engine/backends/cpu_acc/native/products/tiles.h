// What the kernels share: packing a panel, and the loop of a tile.
//
// A tile is kMR rows by kNV vectors, so NR = kNV * kLanes. Vector `v` lies in panel v / kVectors.
// A line is what one instruction reads of a panel, across all of its 16 columns.
#pragma once

#include "product_kernel.h"
#include "simd/vec.h"

namespace narrowcast {
namespace {

constexpr int64_t padded(int64_t count, int64_t step) { return (count + step - 1) / step * step; }

// Calls body(k, column, weight) for a whole panel, with zeros to 16 columns and to a multiple of K.
template <class T, class Body>
ALWAYS_INLINE void for_weights(Weights weights, int64_t k_multiple, Body body) {
    const T* data = static_cast<const T*>(weights.data);
    for (int64_t k = 0, end = padded(weights.depth, k_multiple); k < end; ++k) {
        const int columns = k < weights.depth ? int(weights.columns) : 0;
#pragma GCC unroll 1
        for (int column = 0; column < kPanelWidth; ++column)
            body(k, column,
                 column < columns ? data[k * weights.depth_stride + column * weights.column_stride] : T{});
    }
}

// In a line, each column has kKR consecutive values of K side by side. With kKR = 2:
//             column 0   column 1        column 15
//     line 0  | k0 k1 |  | k0 k1 |  ...  | k0 k1 |
//     line 1  | k2 k3 |  | k2 k3 |  ...  | k2 k3 |
template <class T, int kKR, int kKMultiple = kKR>
struct Interleaved {
    static int64_t panel_bytes(int64_t depth) { return padded(depth, kKMultiple) * kPanelWidth * sizeof(T); }

    static void pack(const Weights& weights, void* panel) {
        for_weights<T>(weights, kKMultiple, [=](uint64_t k, int column, T weight) {
            static_cast<T*>(panel)[(k / kKR * kPanelWidth + column) * kKR + k % kKR] = weight;
        });
    }
};

// Kernel::sum<kMR, kNV> at each of these heights, lowest first. Rows between two take the taller one.
template <class Kernel, int kNV, int... kHeights>
constexpr TileSet tiles_of_vectors() {
    TileSet set;
    const auto add = [&](int height, auto function) {
        while (set.tallest < height) set.by_rows[++set.tallest] = function;
    };
    (add(kHeights, &Kernel::template sum<kHeights, kNV>), ...);
    return set;
}

template <class Kernel, int kPanels, int... kHeights>
constexpr TileSet tiles() {
    return tiles_of_vectors<Kernel, kPanels * kVectors, kHeights...>();
}

// A short tile repeats its first row, which keeps the loop free of branches.
template <class Row, int kMR>
ALWAYS_INLINE void find_rows(const Product& product, const Tile& tile, const Row* (&rows)[kMR]) {
    const auto* words = static_cast<const uint32_t*>(product.rows);
    const auto find = [&](auto offset) __attribute__((always_inline)) {
        for_tile<kMR, 1>(TILE_BODY(r, ) {
            rows[r] = reinterpret_cast<const Row*>(words + offset(tile.first_row + (r < tile.rows ? r : 0)));
        });
    };
    if (product.row_offsets)
        find([&](int64_t row) { return product.row_offsets[row]; });
    else
        find([&](int64_t row) { return row * product.row_stride; });
}

ALWAYS_INLINE uint32_t zero_point_of(const Product& product, const Tile& tile, int64_t r) {
    return product.zero_points ? product.zero_points[tile.first_row + (r < tile.rows ? r : 0)]
                               : product.zero_point;
}

// Integer sums are unsigned so that they may wrap on the way. Their final value is an int32.
template <class Sum, int kMR, int kNV>
ALWAYS_INLINE void store_sums(const Sum (&sums)[kMR][kNV], const Tile& tile) {
    float* out = tile.sums;
    for_tile<kMR, kNV>(TILE_BODY(r, v) {
        float* place = out + v / kVectors * kSumsPerPanel + r * kPanelWidth + v % kVectors * kLanes;
        if constexpr (__is_same(Sum, Vec))
            store(sums[r][v], place);
        else
            store(__builtin_convertvector(Ints(sums[r][v]), Vec), place);
    });
}

template <class T>
ALWAYS_INLINE Ints splat_word(const T* from) {
    float word;  // Whatever its bits: broadcasting a float takes the load unit alone.
    __builtin_memcpy(&word, from, sizeof word);
#if defined(__AVX512F__)
    return Ints(_mm512_set1_ps(word));
#elif defined(__AVX2__)
    return Ints(_mm256_set1_ps(word));
#else
    return Ints{} + __builtin_bit_cast(int32_t, word);
#endif
}

// A tile's place in each of its panels, which it reads kBytes at a time while it prefetches.
template <int kNV, int kBytes>
class Streams {
  public:
    ALWAYS_INLINE explicit Streams(const Tile& tile)
        : line_(tile.panel),
          stride_(tile.panel_stride),
          ahead_(tile.ahead),
          pace_(tile.pace * kStripBytes >> 8) {}

    // In the panel that holds vector `v`.
    ALWAYS_INLINE const char* line(int v) const { return line_ + v / kVectors * stride_; }
    // Vector `v` of a line that has a 32-bit word for each column.
    ALWAYS_INLINE Ints words(int v, int64_t offset) const {
        return load<Ints>(line(v) + offset + v % kVectors * sizeof(Ints));
    }
    ALWAYS_INLINE void advance(int64_t bytes = kBytes) { line_ += bytes; }

    ALWAYS_INLINE void fetch_ahead() {
        for_tile<(kStripBytes + 63) / 64, 1>(TILE_BODY(part, ) {
            __builtin_prefetch(reinterpret_cast<const void*>(ahead_ + part * 64), 0, 2);
        });
        ahead_ += pace_;
    }

  private:
    static constexpr int kStripBytes = (kNV + kVectors - 1) / kVectors * kBytes;

    const char* line_;
    int64_t stride_;
    uintptr_t ahead_;
    int64_t pace_;
};

// The tiles of any instruction that multiplies one 32-bit word of a row, broadcast, by a line of weights:
//     sums[r][v] = Dot::start(row r's zero point, the panel's first Dot::kHeaderBytes, v)
//     for each tap, for k in Dot::words(K):
//         Dot::add(word k of row r, Dot::read(the next Dot::kLineBytes, v), sums[r][v])
template <class Dot>
struct WordTiles {
    template <int kMR, int kNV>
    static void sum(const Product& product, const Tile& tile) {
        constexpr int kUnrolled = 4;
        typename Dot::Sum sums[kMR][kNV];
        Streams<kNV, kUnrolled * Dot::kLineBytes> streams(tile);
        const uint32_t* rows[kMR];
        find_rows(product, tile, rows);
        const auto start = [&](auto zero_point) __attribute__((always_inline)) {
            for_tile<kMR, kNV>(
                TILE_BODY(r, v) { sums[r][v] = Dot::start(zero_point(r), streams.line(v), v % kVectors); });
        };
        if (Dot::kHeaderBytes && product.zero_points)
            start([&](int r) { return zero_point_of(product, tile, r); });
        else
            start([&](int) { return product.zero_point; });
        streams.advance(Dot::kHeaderBytes);

        const auto add_line = [&](int64_t k, int64_t offset) __attribute__((always_inline)) {
            Ints weights[kNV];
            for_tile<1, kNV>(
                TILE_BODY(, v) { weights[v] = Dot::read(streams.line(v) + offset, v % kVectors); });
            for_tile<kMR, kNV>(TILE_BODY(r, v) {
                auto sum = sums[r][v];  // GCC keeps an array in memory if assembly names its elements.
                Dot::add(splat_word(rows[r] + k), weights[v], sum);
                sums[r][v] = sum;
            });
        };
        for (int64_t tap = 0; tap < product.taps; ++tap) {
            int64_t k = product.tap_offsets ? product.tap_offsets[tap] : 0;
            const int64_t end = k + Dot::words(product.depth);
            for (; k + kUnrolled <= end; k += kUnrolled, streams.advance()) {
                streams.fetch_ahead();
                for_tile<kUnrolled, 1>(TILE_BODY(i, ) { add_line(k + i, i * Dot::kLineBytes); });
            }
#pragma GCC unroll 1
            for (; k < end; ++k, streams.advance(Dot::kLineBytes)) add_line(k, 0);
        }
        store_sums(sums, tile);
    }
};

// Gives a record the tiles that fill this instruction set's registers, beside a line and a broadcast.
template <class Dot>
constexpr ProductKernel with_word_tiles(ProductKernel kernel) {
    using Tiles = WordTiles<Dot>;
    kernel.reads_windows = true;
    if constexpr (kLanes == 16) {
        // Under eight sums, a tile only waits on the multiplier. Over twelve rows, pointers to them spill.
        kernel.tiles[0] = tiles<Tiles, 1, 8, 12>();
        kernel.tiles[1] = tiles<Tiles, 2, 4, 8, 10, 12>();
        kernel.tiles[2] = tiles<Tiles, 3, 1, 2, 4, 5, 6, 7, 8>();
    } else if constexpr (kLanes == 8 || kRegisters == 32) {
        kernel.tiles[0] = tiles<Tiles, 1, 1, 2, 3, 4, 5, 6>();
        kernel.half_tiles = tiles_of_vectors<Tiles, kVectors / 2, 6>();
    } else {
        kernel.tiles[0] = tiles<Tiles, 1, 1, 2>();
    }
    return kernel;
}

}  // namespace
}  // namespace narrowcast
