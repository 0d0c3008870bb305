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

// One row of G g G' for each 3x3 filter g, where G = [1 0 0; 1 1 1; 1 -1 1; 0 0 1]. Winograd's own G halves
// the middle rows, which `winograd_output` makes up for. Done on each run, so that weights stay 16-bit.
template <class Dot>
void winograd_filters(const char* panel, int64_t channels, int row, float* out) {
    const int64_t tap_bytes = channels * Dot::kLineBytes;
    const auto transform = [&](auto mix) __attribute__((always_inline)) {
        for (int64_t channel = 0; channel < channels; ++channel)
            for_tile<1>(TILE_BODY(, v) {
                Vec mixed[3];
                for (int x = 0; x < 3; ++x)
                    mixed[x] = mix([&](int y) {
                        return Vec(Dot::read(panel + (3 * y + x) * tap_bytes + channel * Dot::kLineBytes, v));
                    });
                const Vec ends = mixed[0] + mixed[2];
                const Vec results[4] = {mixed[0], ends + mixed[1], ends - mixed[1], mixed[2]};
                for (int x = 0; x < 4; ++x)
                    store(results[x], out + (x * channels + channel) * kPanelWidth + v * kLanes);
            });
    };
    const float sign = row == 1 ? 1 : -1;
    if (row == 0 || row == 3)
        transform([&](auto tap) { return tap(row ? 2 : 0); });
    else
        transform([&](auto tap) { return tap(0) + (tap(2) + sign * tap(1)); });
}

template <class Dot>
void read_column(const char* panel, int64_t depth, int column, float* out) {
    for (int64_t k = 0; k < depth; ++k)
        out[k] = Vec(Dot::read(panel + k * Dot::kLineBytes, column / kLanes))[column % kLanes];
}

template <class Dot>
constexpr ProductKernel widening(const char* format, DType weights) {
    return with_word_tiles<Dot>({
        .format = format,
        .weights = weights,
        .panel_bytes = Dot::panel_bytes,
        .pack = Dot::pack,
        .row_bytes = [](int64_t depth) { return 4 * depth; },
        .read_column = read_column<Dot>,
        .winograd_filters = winograd_filters<Dot>,
    });
}

}  // namespace
}  // namespace narrowcast
