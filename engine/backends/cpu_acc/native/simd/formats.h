// How each float dtype is loaded, rounded and stored. Rounding is to nearest, ties to even.
#pragma once

#include "simd/vec.h"

namespace narrowcast {
namespace {

struct Float32 {
    using Stored = float;
    using Packed = Vec;
    static ALWAYS_INLINE Vec widen(Vec x) { return x; }
    static ALWAYS_INLINE Vec narrow(Vec x) { return x; }
    static ALWAYS_INLINE Vec round(Vec x) { return x; }
    static constexpr float kOverflowsFrom = kInfinity;
};

ALWAYS_INLINE Bits extend(Halves x) {
#if defined(__AVX512F__)
    return Bits(_mm512_cvtepu16_epi32(__m256i(x)));
#elif defined(__AVX2__)
    return Bits(_mm256_cvtepu16_epi32(__m128i(x)));
#else
    return __builtin_convertvector(x, Bits);
#endif
}

struct Float16 {
    using Stored = uint16_t;
    using Packed = Halves;

#if defined(__AVX512F__)
    static ALWAYS_INLINE Vec widen(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
    static ALWAYS_INLINE Halves narrow(Vec x) {
        return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
    }
#elif defined(USE_NEON)
    static ALWAYS_INLINE Vec widen(Halves x) { return Vec(vcvt_f32_f16(float16x4_t(x))); }
    static ALWAYS_INLINE Halves narrow(Vec x) { return Halves(vcvt_f16_f32(float32x4_t(x))); }
#elif defined(__F16C__)
    static ALWAYS_INLINE Vec widen(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
    static ALWAYS_INLINE Halves narrow(Vec x) {
        return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
    }
#else
    static ALWAYS_INLINE Vec widen(Halves x) {
        const Bits bits = extend(x), size = (bits & 0x7fff) << 13;
        // Multiplying moves the exponent's bias, and normalises subnormals too.
        const Bits finite = Bits(Vec(size) * 0x1p112f);
        return Vec((finite | (Bits(Ints(size) >= 0x0f800000) & 0x7f800000)) | (bits & 0x8000) << 16);
    }

    static ALWAYS_INLINE Halves narrow(Vec x) {
        const Vec size = magnitude(x);
        const Bits bits = Bits(size);
        const Bits normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
        // One half has a last place of 2^-24, which is that of fp16's subnormals: the adder rounds for us.
        const Bits subnormal = Bits(size + 0.5f) - 0x3f000000;
        Bits half = size < 0x1p-14f ? subnormal : normal;
        half = size >= 65520.0f ? Bits{} + 0x7c00 : half;
        half = size != size ? Bits{} + 0x7e00 : half;
        return __builtin_convertvector(half | (Bits(x) >> 16 & 0x8000), Halves);
    }
#endif
    static ALWAYS_INLINE Vec round(Vec x) { return widen(narrow(x)); }
    static constexpr float kOverflowsFrom = 65520.0f;
};

struct BFloat16 {
    using Stored = uint16_t;
    using Packed = Halves;
    static ALWAYS_INLINE Vec widen(Halves x) { return Vec(extend(x) << 16); }
    static ALWAYS_INLINE Halves narrow(Vec x) { return Halves(shorten(Ints(round(x)) >> 16)); }

    static ALWAYS_INLINE Vec round(Vec x) {
        const Bits bits = Bits(x);
        // A NaN is made quiet instead, since a carry could turn it into infinity or zero.
        return Vec((x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
    }
    static constexpr float kOverflowsFrom = 0x1.ffp127f;
};

// Notes whether any finite value that it saw becomes infinite in the format.
template <class Format>
class OverflowWatch {
  public:
    ALWAYS_INLINE Vec see(Vec x, int64_t lanes = kLanes) {
        const Ints size = rank(magnitude(first_lanes(x, lanes, 0)));
        largest_ = size > largest_ ? size : largest_;
        return x;
    }
    ALWAYS_INLINE bool overflowed() const {
        return Format::kOverflowsFrom < kInfinity &&
               any_lane(largest_ >= rank(splat(Format::kOverflowsFrom)));
    }

  private:
    // Keeps the order of finite sizes, and wraps infinity and NaN round to below them.
    static ALWAYS_INLINE Ints rank(Vec size) { return Ints(Bits(size) + 0x00800000); }

    Ints largest_{};
};

template <class Body>
ALWAYS_INLINE auto with_format(DType dtype, Body body) {
    if (dtype == DType::Float16) return body(Float16{});
    if (dtype == DType::BFloat16) return body(BFloat16{});
    return body(Float32{});
}

}  // namespace
}  // namespace narrowcast
