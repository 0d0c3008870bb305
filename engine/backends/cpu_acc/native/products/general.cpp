// A kernel for every format, from plain vector instructions. Compiled once for each width of vector.
// product_kernel.h draws a product, and tiles.h has the loop that most kernels share: read those first.
#include "products/blocks.h"
#include "products/byte_windows.h"
#include "products/int16_attention.h"
#include "products/scaled_blocks.h"
#include "products/split_bytes.h"
#include "products/widening.h"

#if defined(__AVX2__) && !defined(__AVX512F__)
#define HAS_SHORT_SUMS
#include "products/short_panels.h"
#endif

namespace narrowcast {
namespace {

// Only x86 multiplies pairs of int16 faster than it does floats.
#if defined(__SSE2__)
struct ShortPairs {
    static constexpr int kKeys = kRegisters == 32 ? 8 : 3;  // The products need a register too.
    static ALWAYS_INLINE void add(Ints left, Ints right, Ints& sum) {
#if defined(__AVX2__)
        asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(dot_pairs(left, right)));  // GCC would move the sums about.
#else
        sum = Ints(Bits(sum) + Bits(dot_pairs(left, right)));
#endif
    }
};
constexpr ProductKernel kBytes = with_attention<ShortPairs>(kSplitBytes);
#else
constexpr ProductKernel kBytes = kSplitBytes;
#endif

}  // namespace

// Float32 comes first: operators use it for right-hand sides that arrive at run time.
constexpr ProductKernel kKernels[] = {
    widening<Widening<Float32>>("fp32", DType::Float32),
    widening<Widening<Float16>>("fp16", DType::Float16),
    widening<WideningBFloat16>("bf16", DType::BFloat16),
    kBytes,
    kWidenedWindows,
    block_weights<4>("int4_weights"),
    block_weights<8>("int8_weights"),
    scaled_blocks<4, NibbleProducts>(),
    scaled_blocks<8, ByteProducts>(),
#if defined(__AVX2__)
    kPairedWindows,
#endif
#if defined(HAS_SHORT_SUMS)
    kShortSums,
#endif
};

extern const ProductKernels PRODUCT_TABLE = kKernels;

}  // namespace narrowcast
