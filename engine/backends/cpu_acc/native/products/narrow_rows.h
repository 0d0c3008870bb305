// The rows and panels of the kernels whose instructions multiply bfloat16 or bytes without widening them.
// Panels are `Interleaved`. Rows and panels are both padded with zeros to a multiple of kKMultiple.
#pragma once

#include "products/quantize.h"
#include "products/tiles.h"

namespace narrowcast {
namespace {

ALWAYS_INLINE void store_low_bytes(Ints x, char* to, int64_t lanes) {
#if defined(__AVX512F__)
    if (lanes != kLanes) return _mm512_mask_cvtepi32_storeu_epi8(to, (1u << lanes) - 1, __m512i(x));
    store(_mm512_cvtepi32_epi8(__m512i(x)), to);
#else
    using Bytes = uint8_t __attribute__((vector_size(kLanes)));
    store(__builtin_convertvector(shorten(x), Bytes), to, lanes);
#endif
}

template <int kKR, int kKMultiple>
struct BFloat16Layout : Interleaved<uint16_t, kKR, kKMultiple> {
    using Sum = Vec;
    static constexpr int kHeaderBytes = 0;

    static ALWAYS_INLINE Vec start(uint32_t, const char*, int) { return Vec{}; }
    static int64_t row_bytes(int64_t depth) { return padded(depth, kKMultiple) * 2; }

    static constexpr ProductKernel record() {
        return {.format = "bf16",
                .weights = DType::BFloat16,
                .rows = DType::BFloat16,
                .panel_bytes = BFloat16Layout::panel_bytes,
                .pack = BFloat16Layout::pack,
                .row_bytes = row_bytes};
    }
};

// A row holds q + its zero point, as a `Byte`. The multiply takes the bytes as they are, and the panel's
// header corrects for that. Nothing saturates.
//     sums[m][n] = zero_point[m] * header[n] + the sum over k of bytes[m][k] * weights[k][n]
//     panel: | header: minus each column's total, 16 x int32 | line 0 | line 1 | ...
template <class Byte, int kKR, int kKMultiple>
struct ByteLayout {
    using Sum = Bits;
    using Lines = Interleaved<int8_t, kKR, kKMultiple>;
    static constexpr int kHeaderBytes = kPanelWidth * sizeof(int32_t);
    static constexpr bool kIsSigned = Byte(-1) < 0;

    static int64_t panel_bytes(int64_t depth) { return kHeaderBytes + Lines::panel_bytes(depth); }
    static int64_t row_bytes(int64_t depth) { return padded(depth, kKMultiple); }

    static void pack(const Weights& weights, void* panel) {
        int32_t header[kPanelWidth] = {};
        for_weights<int8_t>(weights, 1,
                            [&](int64_t, int column, int8_t weight) { header[column] -= weight; });
        __builtin_memcpy(panel, header, kHeaderBytes);
        Lines::pack(weights, static_cast<char*>(panel) + kHeaderBytes);
    }

    static RowScale quantize_row(const FloatRow& in, void* row) {
        const Quantizer quantizer(in);
        const int64_t depth = in.depth;
        const int32_t zero_point = -quantizer.lowest() - (kIsSigned ? 128 : 0);
        char* out = static_cast<char*>(row);
        const int64_t done = kIsSigned ? 0 : quantizer.first_bytes(out);
        for_vectors(
            depth - done, VECTOR_BODY(i, lanes) {
                store_low_bytes(quantizer.quantized(done + i, lanes) + zero_point, out + done + i, lanes);
            });
        __builtin_memset(out + depth, 0, padded(depth, kKMultiple) - depth);
        return {quantizer.scale(), zero_point};
    }

    static ALWAYS_INLINE Bits start(uint32_t zero_point, const char* panel, int v) {
        return zero_point * load<Bits>(panel + v * sizeof(Bits));
    }

    static constexpr ProductKernel record() {
        return {.format = "hybrid",
                .weights = DType::Int8,
                .rows = kIsSigned ? DType::Int8 : DType::UInt8,
                .panel_bytes = panel_bytes,
                .pack = pack,
                .row_bytes = row_bytes,
                .quantize_row = quantize_row};
    }
};

// A line with one 32-bit word, of kKR values of K, for each column.
template <int kKR>
struct WordLine {
    static constexpr int kLineBytes = 4 * kPanelWidth;

    static ALWAYS_INLINE int64_t words(int64_t depth) { return (depth + kKR - 1) / kKR; }
    static ALWAYS_INLINE Ints read(const char* line, int v) { return load<Ints>(line + v * sizeof(Ints)); }
};

}  // namespace
}  // namespace narrowcast
