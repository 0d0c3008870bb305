// Swaps rows and columns, a square of vectors at a time.
#pragma once

#include "simd/formats.h"

namespace narrowcast {
namespace {

ALWAYS_INLINE void transpose(Vec (&rows)[kLanes]) {
#if defined(__AVX512F__)
    // Interleaving the upper and the lower rows, once for each bit of the index, swaps row and column.
    const Ints low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    for (int bit = 0; bit < 4; ++bit) {
        Vec mixed[16];
        for (int i = 0; i < 16; ++i)
            mixed[i] = _mm512_permutex2var_ps(rows[i / 2], __m512i(low + i % 2 * 8), rows[i / 2 + 8]);
        for (int i = 0; i < 16; ++i) rows[i] = mixed[i];
    }
#elif defined(__AVX2__)
    Vec pairs[8], quads[8];
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    for (int i = 0; i < 8; i += 4)
        for (int j = 0; j < 2; ++j) {
            quads[i + 2 * j] = _mm256_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0x44);
            quads[i + 2 * j + 1] = _mm256_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0xee);
        }
    for (int i = 0; i < 4; ++i) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
#else
    for (int i = 0; i < kLanes; ++i)
        for (int j = 0; j < i; ++j) {
            const float upper = rows[j][i];
            rows[j][i] = rows[i][j];
            rows[i][j] = upper;
        }
#endif
}

inline void transpose_to_panel(const float* in, int64_t stride, int64_t rows, int64_t depth, float* panel) {
    for (int64_t first = 0; first < kPanelWidth; first += kLanes)
        for_vectors(
            depth, VECTOR_BODY(k, lanes) {
                Vec block[kLanes];
                for (int i = 0; i < kLanes; ++i)
                    block[i] = first + i < rows ? load(in + (first + i) * stride + k, lanes) : Vec{};
                transpose(block);
                for (int i = 0; i < lanes; ++i) store(block[i], panel + (k + i) * kPanelWidth + first);
            });
}

// Elements of 16 bits cross in the upper halves of the lanes. Nothing is computed, so all bits survive.
template <class T>
ALWAYS_INLINE void transpose_square(const T* in, int64_t in_stride, T* out, int64_t out_stride, int64_t rows,
                                    int64_t columns) {
    Vec block[kLanes];
    for (int i = 0; i < kLanes; ++i) {
        const T* row = in + (i < rows ? i : 0) * in_stride;
        if constexpr (sizeof(T) == 4)
            block[i] = load(row, columns);
        else
            block[i] = Vec(extend(load<Halves>(row, columns)) << 16);
    }
    transpose(block);
    for (int i = 0; i < columns; ++i)
        if constexpr (sizeof(T) == 4)
            store(block[i], out + i * out_stride, rows);
        else
            store(shorten(Ints(block[i]) >> 16), out + i * out_stride, rows);
}

template <class T>
void transpose_matrix(const T* in, int64_t in_stride, T* out, int64_t out_stride, int64_t rows,
                      int64_t columns) {
    // Where there is room, the last square overlaps the one before instead of being partial.
    const auto start = [](int64_t wanted, int64_t size) {
        return wanted + kLanes <= size || size < kLanes ? wanted : size - kLanes;
    };
    for (int64_t next_column = 0; next_column < columns; next_column += kLanes)
        for (int64_t next_row = 0; next_row < rows; next_row += kLanes) {
            const int64_t row = start(next_row, rows), column = start(next_column, columns);
            const T* from = in + row * in_stride + column;
            T* to = out + column * out_stride + row;
            if (rows >= kLanes && columns >= kLanes)
                transpose_square(from, in_stride, to, out_stride, kLanes, kLanes);
            else
                transpose_square(from, in_stride, to, out_stride, rows < kLanes ? rows : kLanes,
                                 columns < kLanes ? columns : kLanes);
        }
}

inline void transpose_elements(int64_t size, const void* in, int64_t in_stride, void* out, int64_t out_stride,
                               int64_t rows, int64_t columns) {
    if (size == 4)
        transpose_matrix(static_cast<const uint32_t*>(in), in_stride, static_cast<uint32_t*>(out), out_stride,
                         rows, columns);
    else
        transpose_matrix(static_cast<const uint16_t*>(in), in_stride, static_cast<uint16_t*>(out), out_stride,
                         rows, columns);
}

}  // namespace
}  // namespace narrowcast
