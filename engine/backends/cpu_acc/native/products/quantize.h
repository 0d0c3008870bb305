// How an int8 product quantizes a row. Every kernel of that format must agree on the integers.
//     q = clamp(round(x / scale), lowest, highest)
#pragma once

#include "product_kernel.h"
#include "simd/vec.h"

namespace narrowcast {
namespace {

// Symmetric, q spans +-127. Asymmetric, its 256 values span the row and zero, so q can need nine bits.
class Quantizer {
  public:
    ALWAYS_INLINE explicit Quantizer(const FloatRow& row) : row_(row) {
        if (row.grid) {
            scale_ = row.grid->step;
            lowest_ = row.grid->lowest;
            highest_ = lowest_ + 255.0f;
            kept_ = scale_ > 0 ? -1 : 0;
            return;
        }
        // Floats of one sign order as their bits do, with infinity and NaN last.
        Ints most_positive{};
        Bits most_negative = Bits(-Vec{});
        for_vectors(
            row.depth, VECTOR_BODY(i, lanes) {
                const Bits x = Bits(values(i, lanes));
                most_positive = Ints(x) > most_positive ? Ints(x) : most_positive;
                most_negative = x > most_negative ? x : most_negative;
            });
        const Vec above = Vec(most_positive), below = magnitude(Vec(most_negative));
        const bool is_finite = !any_lane(~((above < kInfinity) & (below < kInfinity)));
        const float high = largest_lane(above), low = largest_lane(below);
        scale_ = row.asymmetric ? (high + low) / 255.0f : (high > low ? high : low) / 127.0f;
        if (!is_finite) scale_ = __builtin_nanf("");
        if (!(scale_ > 0)) return;
        lowest_ = row.asymmetric ? (kRounder - low / scale_) - kRounder : -127.0f;
        highest_ = row.asymmetric ? lowest_ + 255.0f : 127.0f;
        kept_ = -1;
    }

    // NaN for a row that is not finite, whose integers are all zero.
    float scale() const { return scale_; }
    // No q is below this, or more than 255 above it.
    int32_t lowest() const { return int32_t(lowest_); }

    ALWAYS_INLINE Ints quantized(int64_t first, int64_t lanes = kLanes) const {
        fetch_next_row(first);
        const Vec x = values(first, lanes);
        // In this order, a NaN becomes `lowest`.
        const Vec exact = at_most(at_least(splat(lowest_), x / scale_), splat(highest_));
        return Ints(Bits(exact + kRounder) - Bits(splat(kRounder))) & kept_;
    }

    // Writes q - lowest for as many values as it can do faster than `quantized`, and returns their count.
    ALWAYS_INLINE int64_t first_bytes([[maybe_unused]] char* out) const {
        int64_t done = 0;
#if defined(__AVX2__) && !defined(__AVX512F__)
        // Packing saturates, which raises a NaN, and all else that is too low, to `lowest`.
        const auto words = [&](int64_t first) __attribute__((always_inline)) {
            const auto whole = [&](int64_t at) __attribute__((always_inline)) {
                return _mm256_cvtps_epi32(at_most(values(at, kLanes) / scale_, splat(highest_)));
            };
            fetch_next_row(first);
            return _mm256_subs_epi16(_mm256_packs_epi32(whole(first), whole(first + kLanes)),
                                     _mm256_set1_epi16(int16_t(lowest_)));
        };
        for (; kept_ && done + 4 * kLanes <= row_.depth; done += 4 * kLanes) {
            const __m256i bytes = _mm256_packus_epi16(words(done), words(done + 2 * kLanes));
            store(shuffle(Vec(bytes), Ints{0, 4, 1, 5, 2, 6, 3, 7}), out + done);
        }
#endif
        return done;
    }

  private:
    // Adding it rounds to even and leaves the integer in the low bits.
    static constexpr float kRounder = 0x1.8p23f;

    // Dividing leaves time for this. The next row usually follows in memory.
    ALWAYS_INLINE void fetch_next_row(int64_t first) const {
        __builtin_prefetch(row_.values + row_.depth + first);
    }

    ALWAYS_INLINE Vec values(int64_t first, int64_t lanes) const {
        const Vec x = load(row_.values + first, lanes);
        return row_.multipliers ? x * load(row_.multipliers + first, lanes) : x;
    }

    FloatRow row_;
    float scale_, lowest_ = 0, highest_ = 0;
    int32_t kept_ = 0;  // A mask: all ones, or zero if the row has no usable scale.
};

}  // namespace
}  // namespace narrowcast
