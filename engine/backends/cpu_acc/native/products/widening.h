// "fp32", "fp16" and "bf16": float32 rows times weights that are widened in registers.
//     sums[m][n] += rows[m][k] * float32(weights[k][n])
#pragma once

#include "products/tiles.h"
#include "simd/formats.h"

namespace narrowcast {
namespace {

// A line holds one weight of each of the panel's columns.
template <class Format>
struct Widening : Interleaved<typename Format::Stored, 1> {
    using Sum = Vec;
    static constexpr int kHeaderBytes = 0, kLineBytes = kPanelWidth * sizeof(typename Format::Stored);

    static ALWAYS_INLINE Vec start(uint32_t, const char*, int) { return Vec{}; }
    static ALWAYS_INLINE int64_t words(int64_t depth) { return depth; }
    static ALWAYS_INLINE Ints read(const char* line, int v) {
        return Ints(Format::widen(load<typename Format::Packed>(line + v * (kLineBytes / kVectors))));
    }
    static ALWAYS_INLINE void add(Ints word, Ints weights, Vec& sum) {
        multiply_add(Vec(word), Vec(weights), sum);
    }
};

// A bf16 is the high half of a float32, so one shift or mask widens a line that is laid out as
//     | column 0, column 8 | column 1, column 9 | ... | column 7, column 15 |    (32-bit words, low half
//     first)
struct WideningBFloat16 : Widening<BFloat16> {
    static void pack(const Weights& weights, void* panel) {
        for_weights<uint16_t>(weights, 1, [=](int64_t k, unsigned column, uint16_t weight) {
            static_cast<uint16_t*>(panel)[k * kPanelWidth + column % 8 * 2 + column / 8] = weight;
        });
    }

    static ALWAYS_INLINE Ints read(const char* line, [[maybe_unused]] int v) {
#if defined(__AVX512F__)
        // Each index of 0x80 gives a byte of zeros.
        constexpr uint32_t kLow = 0x01008080, kHigh = 0x03028080;
        constexpr Bits kOrder = Bits{kLow,  kLow,  kLow,  kLow,  kLow,  kLow,  kLow,  kLow,
                                     kHigh, kHigh, kHigh, kHigh, kHigh, kHigh, kHigh, kHigh} +
                                Bits{0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3} * 0x04040000;
        const __m512i twice =
            _mm512_broadcast_i64x4(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(line)));
        return Ints(_mm512_shuffle_epi8(twice, __m512i(kOrder)));
#else
        const Bits words = load<Bits>(line + v % (kVectors / 2) * sizeof(Bits));
        return Ints(v < kVectors / 2 ? words << 16 : words & 0xffff0000);
#endif
    }
};

// One row of G g G' for each 3x3 filter g. Done on each run, so that weights stay 16-bit.
//     G = [1 0 0; 1 1 1; 1 -1 1; 1 2 4; 1 -2 4; 0 0 1], and for a side of 2 without the rows that hold a 4.
// Winograd's own G has fractions, which `winograd_output` makes up for. Calls body(channel, v, column,
// filters).
template <class Dot, int kSide>
ALWAYS_INLINE void for_transformed_filters(const char* panel, int64_t channels, int row, auto body) {
    const int64_t tap_bytes = channels * Dot::kLineBytes;
    const auto transform = [&](auto mix) __attribute__((always_inline)) {
        for (int64_t channel = 0; channel < channels; ++channel)
            for_tile<1>(TILE_BODY(, v) {
                Vec mixed[3];
                const char* line = panel + channel * Dot::kLineBytes;
                for_tile<3, 1>(TILE_BODY(x, ) {
                    asm("" : "+r"(line));  // Or GCC keeps each tap's own address, on the stack.
                    mixed[x] = mix([&](int y) { return Vec(Dot::read(line + 3 * y * tap_bytes, v)); });
                    line += tap_bytes;
                });
                body(channel, v, 0, mixed[0]);
                const Vec ends = mixed[0] + mixed[2];
                body(channel, v, 1, ends + mixed[1]);
                body(channel, v, 2, ends - mixed[1]);
                if constexpr (kSide == 4) {
                    const Vec far = mixed[0] + 4.0f * mixed[2], twice = mixed[1] + mixed[1];
                    body(channel, v, 3, far + twice);
                    body(channel, v, 4, far - twice);
                }
                body(channel, v, kSide + 1, mixed[2]);
            });
    };
    const float point = row == 3 ? 2 : -2;
    if (row == 0 || row > kSide)
        transform([&](auto tap) { return tap(row ? 2 : 0); });
    else if (row == 1)
        transform([&](auto tap) { return tap(0) + tap(2) + tap(1); });
    else if (row == 2)
        transform([&](auto tap) { return tap(0) + tap(2) - tap(1); });
    else if constexpr (kSide == 4)
        transform([&](auto tap) { return tap(0) + 4.0f * tap(2) + point * tap(1); });
}

template <class Dot>
void winograd_filters(int side, const char* panel, int64_t channels, int row, float* out, int64_t stride) {
    const auto keep = [=](int64_t channel, int v, int column, Vec filters) __attribute__((always_inline)) {
        store(filters, out + column * stride + channel * kPanelWidth + v * kLanes);
    };
    if (side == 2)
        for_transformed_filters<Dot, 2>(panel, channels, row, keep);
    else
        for_transformed_filters<Dot, 4>(panel, channels, row, keep);
}

// The filters go from the registers that transform them straight into the sums.
template <class Dot>
void winograd_tile(const WinogradTile& given) {
    const WinogradTile tile = given;
    Vec sums[kWinogradTilePatches][6] = {};
    const float* inputs = nullptr;
    for_transformed_filters<Dot, 4>(
        tile.panel, tile.channels, tile.row,
        [&](int64_t channel, int, int column, Vec filters) __attribute__((always_inline)) {
            if (column == 0)
                __builtin_prefetch(reinterpret_cast<const void*>(tile.ahead + channel * tile.pace), 0, 2);
            inputs = column == 0 ? tile.inputs + channel : inputs + tile.input_plane;
            asm("" : "+r"(inputs));
            for_tile<kWinogradTilePatches, 1>(TILE_BODY(patch, ) {
                Vec sum = sums[patch][column];
                asm("vfmadd231ps %2%{1to16%}, %1, %0"
                    : "+v"(sum)
                    : "v"(filters), "m"(inputs[patch * tile.channels]));
                sums[patch][column] = sum;
            });
        });
    for_tile<kWinogradTilePatches, 6>(TILE_BODY(patch, column) {
        store(sums[patch][column], tile.sums + column * tile.sums_plane + patch * kPanelWidth);
    });
}

template <class Dot>
void read_column(const char* panel, int64_t depth, int column, float* out) {
    for (int64_t k = 0; k < depth; ++k)
        out[k] = Vec(Dot::read(panel + k * Dot::kLineBytes, column / kLanes))[column % kLanes];
}

template <class Dot>
constexpr ProductKernel widening(const char* format, DType weights) {
    ProductKernel kernel = with_word_tiles<Dot>({
        .format = format,
        .weights = weights,
        .panel_bytes = Dot::panel_bytes,
        .pack = Dot::pack,
        .row_bytes = [](int64_t depth) { return 4 * depth; },
        .read_column = read_column<Dot>,
        .winograd_filters = winograd_filters<Dot>,
    });
    if constexpr (kLanes == 16) {
        // Over eight rows, pointers to them pass through the vector units, which are the limit here.
        kernel.tiles[1] = tiles<WordTiles<Dot>, 2, 4, 5, 6, 7, 8>();
        kernel.winograd_tile = winograd_tile<Dot>;
    }
    return kernel;
}

}  // namespace
}  // namespace narrowcast
