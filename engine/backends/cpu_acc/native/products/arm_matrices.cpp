// "bf16" by Arm's BFMMLA, or "hybrid" by SMMLA. Each multiplies two rows by two columns over 8 bytes of K:
//     | row 0 | row 1 |  x  | column 0 | column 1 |  ->  | r0c0 r0c1 r1c0 r1c1 |
#include "products/narrow_rows.h"

namespace narrowcast {
namespace {

#if defined(__ARM_FEATURE_MATMUL_INT8)
struct Squares : ByteLayout<int8_t, 8, 8> {
    static ALWAYS_INLINE void add(Ints rows, Ints columns, Bits& sum) {
        asm("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(rows), "w"(columns));
    }
};
#else
struct Squares : BFloat16Layout<4, 4> {
    static ALWAYS_INLINE void add(Ints rows, Ints columns, Vec& sum) {
        asm("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(rows), "w"(columns));
    }
};
#endif

struct SquareTiles {
    template <int kMR, int kNV>
    static void sum(const Product& product, const Tile& tile) {
        using Sum = Squares::Sum;
        constexpr int kPairs = kPanelWidth / 2;
        const uint32_t* rows[kMR];
        find_rows(product, tile, rows);
        Streams<kNV, 8 * kPanelWidth> streams(tile);
        streams.advance(Squares::kHeaderBytes);

        Sum squares[kMR / 2][kPairs] = {};
        const int64_t end = Squares::row_bytes(product.depth) / 4;
        for (int64_t k = 0; k < end; k += 2, streams.advance()) {
            streams.fetch_ahead();
            Ints pairs[kMR / 2];
            for_tile<kMR / 2, 1>(TILE_BODY(r, ) {
                pairs[r] = Ints(vcombine_u32(vld1_u32(rows[2 * r] + k), vld1_u32(rows[2 * r + 1] + k)));
            });
            for_tile<kPairs, kMR / 2>(TILE_BODY(c, r) {
                Squares::add(pairs[r], load<Ints>(streams.line(0) + c * sizeof(Ints)), squares[r][c]);
            });
        }

        Sum sums[kMR][kNV];
        for_tile<kMR, kNV>(TILE_BODY(r, v) {
            const auto left = uint64x2_t(squares[r / 2][2 * v]),
                       right = uint64x2_t(squares[r / 2][2 * v + 1]);
            sums[r][v] = Sum(r % 2 ? vzip2q_u64(left, right) : vzip1q_u64(left, right)) +
                         Squares::start(zero_point_of(product, tile, r), tile.panel, v);
        });
        store_sums(sums, tile);
    }
};

constexpr ProductKernel kKernels[] = {[] {
    ProductKernel kernel = Squares::record();
    kernel.tiles[0] = tiles<SquareTiles, 1, 2, 4, 6>();
    kernel.tiles[0].row_multiple = 2;
    return kernel;
}()};

}  // namespace

extern const ProductKernels PRODUCT_TABLE = kKernels;

}  // namespace narrowcast
