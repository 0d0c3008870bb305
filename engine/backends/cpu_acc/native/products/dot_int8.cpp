// "hybrid" by the dot product of four bytes, into int32: VPDPBUSD of AVX512-VNNI and AVX-VNNI, and Arm's
// SDOT. x86 takes the row's bytes as unsigned, and Arm as signed.
#include "products/conv_tiles.h"
#include "products/int16_attention.h"
#include "products/narrow_rows.h"
#include "products/scaled_blocks.h"

namespace narrowcast {
namespace {

#if defined(__x86_64__) || defined(NARROWCAST_EMULATE)
using RowByte = uint8_t;
#else
using RowByte = int8_t;
#endif

struct Quads : ByteLayout<RowByte, 4, 4>, WordLine<4> {
    static ALWAYS_INLINE void add(Ints quad, Ints weights, Bits& sum) {
#if defined(NARROWCAST_EMULATE)
        emulated::dot_bytes(quad, weights, sum);
#elif defined(__AVX512F__)
        asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(quad), "v"(weights));
#elif defined(__x86_64__)
        asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(quad), "x"(weights));
#else
        asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(quad), "w"(weights));
#endif
    }
};

// In blocks, it is the weights that x86 takes as unsigned.
struct BlockQuads : WidenedBytes {
    static constexpr int kOffset = __is_same(RowByte, uint8_t) ? 128 : 0;
    static ALWAYS_INLINE void add(Ints quad, Ints weights, Ints& sum) {
        Bits bits = Bits(sum);
        Quads::add(weights, quad, bits);
        sum = Ints(bits);
    }
};

constexpr ProductKernel kQuads = with_conv_tiles<Quads>(with_word_tiles<Quads>(Quads::record()));

#if defined(__AVX2__)
struct ShortPairs {
    static constexpr int kKeys = kScoredKeys;
    static ALWAYS_INLINE void add(Ints left, Ints right, Ints& sum) {
#if defined(__AVX512F__)
        asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#else
        asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
#endif
    }
};
constexpr ProductKernel kBytes = with_attention<ShortPairs>(kQuads);
#else
constexpr ProductKernel kBytes = kQuads;
#endif

constexpr ProductKernel kKernels[] = {
    kBytes,
    scaled_blocks<4, BlockQuads>(),
    scaled_blocks<8, BlockQuads>(),
};

}  // namespace

extern const ProductKernels PRODUCT_TABLE = kKernels;

}  // namespace narrowcast
