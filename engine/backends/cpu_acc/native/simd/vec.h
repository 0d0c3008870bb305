// The vector type that the kernels are written over, and the few operations that need intrinsics.
//
// Everything under simd/ and products/ has internal linkage and avoids the standard library's templates: the
// linker would otherwise be free to hand an AVX2 copy of a function to the portable path.
#pragma once

#include "kernels.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(USE_NEON)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))

namespace narrowcast {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));

constexpr int kVectors = kPanelWidth / kLanes;  // In a line of a panel.
constexpr float kInfinity = __builtin_inff();

// Lanes past `count` read as zero and are not written.
template <class V = Vec, class T>
ALWAYS_INLINE V load(const T* from, int64_t count = kLanes) {
#if defined(__AVX512F__)
    if (count != kLanes) {
        const __mmask16 wanted = (1u << count) - 1;
        if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi32(wanted, from));
        if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi16(wanted, from));
    }
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)  // The sanitizer does not check masked loads.
    // Copying the lanes to the stack would stall the load that follows.
    if (count != kLanes) {
        if constexpr (sizeof(V) == 32)
            return V(_mm256_maskload_epi32(reinterpret_cast<const int*>(from),
                                           __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count))));
        if constexpr (sizeof(V) == 16)
            if (count % 2 == 0)
                return V(_mm_maskload_epi32(reinterpret_cast<const int*>(from),
                                            __m128i(Shorts{0, 1, 2, 3, 4, 5, 6, 7} < int16_t(count))));
    }
#endif
    V value{};
    __builtin_memcpy(&value, from, count * (sizeof(V) / kLanes));
    return value;
}

template <class V, class T>
ALWAYS_INLINE void store(V value, T* to, int64_t count = kLanes) {
#if defined(__AVX512F__)
    if (count != kLanes) {
        const __mmask16 wanted = (1u << count) - 1;
        if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi32(to, wanted, __m512i(value));
        if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi16(to, wanted, __m256i(value));
    }
#endif
    __builtin_memcpy(to, &value, count * (sizeof(V) / kLanes));
}

// Calls body(offset, lanes) over whole vectors, where `lanes` is a constant, and then over the remainder.
template <class Body>
ALWAYS_INLINE void for_vectors(int64_t count, Body body) {
    int64_t offset = 0;
    for (; offset + kLanes <= count; offset += kLanes) body(offset, kLanes);
    if (offset < count) body(offset, (count - offset) & (kLanes - 1));
}
#define VECTOR_BODY(offset, lanes) [&](int64_t offset, int64_t lanes) __attribute__((always_inline))

// Calls body(row, vector) for each sum of a tile, unrolled.
template <int kRows, int kWidth = kVectors, class Body>
ALWAYS_INLINE void for_tile(Body body) {
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 8
        for (int v = 0; v < kWidth; ++v) body(r, v);
}
#define TILE_BODY(row, vector) [&](int row, int vector) __attribute__((always_inline))

// Keeps the sum in a register of its own. Left alone, GCC moves sums about and spills some.
ALWAYS_INLINE void multiply_add(Vec left, Vec right, Vec& sum) {
#if defined(__AVX2__)
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#else
    sum += left * right;
#endif
}

// Keeps interleaved chains as they were written. Left alone, GCC puts one after the other.
ALWAYS_INLINE Vec in_order(Vec x) {
#if defined(__AVX2__)
    asm volatile("" : "+v"(x));
#endif
    return x;
}

// Keeps a product from being fused with the addition that follows it.
ALWAYS_INLINE Vec unfused(Vec product) {
#if defined(__AVX2__)
    asm("" : "+v"(product));
#elif defined(__aarch64__)
    asm("" : "+w"(product));
#endif
    return product;
}

ALWAYS_INLINE Vec splat(float value) { return value - Vec{}; }
ALWAYS_INLINE Vec magnitude(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

// These two pass on a NaN in `x`.
ALWAYS_INLINE Vec at_least(Vec x, Vec low) {
#if defined(__AVX512F__)
    return _mm512_max_ps(low, x);
#elif defined(__AVX2__)
    return _mm256_max_ps(low, x);
#else
    return low > x ? low : x;
#endif
}

ALWAYS_INLINE Vec at_most(Vec x, Vec high) {
#if defined(__AVX512F__)
    return _mm512_min_ps(high, x);
#elif defined(__AVX2__)
    return _mm256_min_ps(high, x);
#else
    return high < x ? high : x;
#endif
}

ALWAYS_INLINE Vec first_lanes(Vec x, int64_t count, float others) {
    if (count == kLanes) return x;
    Ints lane;
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    return lane < int32_t(count) ? x : splat(others);
}

// Combines each lane with the one half a vector away, then a quarter, and so on.
template <int kDistance = kLanes / 2, class Combine>
ALWAYS_INLINE float across_lanes(Vec x, Combine combine) {
    Vec other;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) other[i] = x[i ^ kDistance];
    if constexpr (kDistance == 1)
        return combine(x, other)[0];
    else
        return across_lanes<kDistance / 2>(combine(x, other), combine);
}

ALWAYS_INLINE float sum_of_lanes(Vec x) {
    return across_lanes(x, [](Vec a, Vec b) { return a + b; });
}

ALWAYS_INLINE float largest_lane(Vec x) {
    return across_lanes(x, [](Vec a, Vec b) { return at_least(a, b); });
}

ALWAYS_INLINE bool any_lane(Ints mask) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)) != 0;
#elif defined(__AVX2__)
    return !_mm256_testz_si256(__m256i(mask), __m256i(mask));
#else
    return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// Lane i of the result is lane sources[i].
ALWAYS_INLINE Vec shuffle(Vec x, Ints sources) {
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps(__m512i(sources), x);
#elif defined(__AVX2__)
    return _mm256_permutevar8x32_ps(x, __m256i(sources));
#else
    return Vec{x[sources[0]], x[sources[1]], x[sources[2]], x[sources[3]]};
#endif
}

ALWAYS_INLINE Vec square_root(Vec x) {
    for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
    return x;
}

// Each lane must fit.
ALWAYS_INLINE Shorts shorten(Ints x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return Shorts(
        _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
#else
    return __builtin_convertvector(x, Shorts);
#endif
}

// The dot product of each lane's pair of int16. Unlike x86's byte multiply, it cannot saturate.
ALWAYS_INLINE Ints dot_pairs(Ints left, Ints right) {
#if defined(__AVX512F__)
    return Ints(_mm512_madd_epi16(__m512i(left), __m512i(right)));
#elif defined(__AVX2__)
    return Ints(_mm256_madd_epi16(__m256i(left), __m256i(right)));
#elif defined(__SSE2__)
    return Ints(_mm_madd_epi16(__m128i(left), __m128i(right)));
#elif defined(USE_NEON)
    const int16x8_t a = int16x8_t(left), b = int16x8_t(right);
    return Ints(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
#else
    const auto low = [](Ints pairs) { return Ints(Bits(pairs) << 16) >> 16; };
    return low(left) * low(right) + (left >> 16) * (right >> 16);
#endif
}

#if defined(__AVX2__)
// Each 16-bit half is the sum of two products of bytes, and saturates.
ALWAYS_INLINE Ints dot_byte_pairs(Ints unsigned_bytes, Ints signed_bytes) {
#if defined(__AVX512F__)
    return Ints(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
#else
    return Ints(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
#endif
}
#endif

}  // namespace
}  // namespace narrowcast
