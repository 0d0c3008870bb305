// "bf16" and "hybrid" on Intel's AMX. A register is 16 rows of 64 bytes, and a tile uses all eight:
//                          panel 0: tmm6   panel 1: tmm7
//     rows  0-15: tmm4     sums: tmm0      sums: tmm1
//     rows 16-31: tmm5     sums: tmm2      sums: tmm3
#include "products/narrow_rows.h"

namespace narrowcast {
namespace {

constexpr int kRegisterRows = 16, kRowBytes = 64, kRegisterBytes = kRegisterRows * kRowBytes;

struct alignas(64) Configuration {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};

#if defined(NARROWCAST_EMULATE)
using emulated::load_configuration, emulated::store_configuration, emulated::zero_register,
    emulated::load_register, emulated::store_register, emulated::multiply_registers;
#else
// In assembly, since GCC 12's intrinsics do not tell the optimizer what memory they touch.
ALWAYS_INLINE void load_configuration(const Configuration& from) { asm volatile("ldtilecfg %0" ::"m"(from)); }
ALWAYS_INLINE void store_configuration(Configuration& to) { asm volatile("sttilecfg %0" : "=m"(to)); }

template <int kTo>
ALWAYS_INLINE void zero_register() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTo));
}

template <int kTo>
ALWAYS_INLINE void load_register(const void* from, int64_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(kTo), "r"(from), "r"(stride) : "memory");
}

template <int kFrom>
ALWAYS_INLINE void store_register(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(kFrom), "r"(to), "r"(stride) : "memory");
}

template <bool kOfBytes, int kSums, int kLeft, int kWeights>
ALWAYS_INLINE void multiply_registers() {
    if constexpr (kOfBytes)
        asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kWeights));
    else
        asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kWeights));
}
#endif

// The configuration is the thread's, and another library may have changed it. Reading it is the cheaper half.
ALWAYS_INLINE void configure() {
    static constexpr Configuration kWanted = {
        1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    Configuration present;
    store_configuration(present);
    if (__builtin_memcmp(&present, &kWanted, sizeof kWanted) != 0) load_configuration(kWanted);
}

// Calls body.operator()<half of the rows, panel>() for each register of sums.
template <int kHalves, int kPanels, class Body>
ALWAYS_INLINE void for_registers(Body body) {
    body.template operator()<0, 0>();
    if constexpr (kPanels > 1) body.template operator()<0, 1>();
    if constexpr (kHalves > 1) body.template operator()<1, 0>();
    if constexpr (kHalves > 1 && kPanels > 1) body.template operator()<1, 1>();
}
#define REGISTER_BODY(half, panel) [&]<int half, int panel>() __attribute__((always_inline))

// Sixteen rows, as a register loads them.
struct EvenRows {
    const char* start;
    int64_t stride;
};

// A convolution's windows, a span of K at a time. A register's rows must be evenly spaced, which they are
// within one line of an image. Any others are copied together first, as is a span that is not within one tap.
class WindowRows {
  public:
    static constexpr int64_t kLongestSpan = 512;

    WindowRows(const Product& product, const Tile& tile, int half) : product_(product) {
        const int64_t first = tile.first_row + half * kRegisterRows;
        const int64_t left = tile.rows - half * kRegisterRows;
        count_ = left < kRegisterRows ? left : kRegisterRows;
        is_even_ = count_ == kRegisterRows && product.depth % kRowBytes == 0;
        for (int64_t r = 0; r < count_; ++r) {
            const int64_t word =
                product.row_offsets ? product.row_offsets[first + r] : (first + r) * product.row_stride;
            rows_[r] = static_cast<const char*>(product.rows) + 4 * word;
            is_even_ = is_even_ && (r < 2 || rows_[r] - rows_[r - 1] == rows_[1] - rows_[0]);
        }
    }

    static int64_t span_at(const Product& product, int64_t k, int64_t end) {
        const int64_t most = product.depth % kRowBytes ? end - k : product.depth - k % product.depth;
        return most < kLongestSpan ? most : kLongestSpan;
    }

    // What lies past the last tap meets zero weights, and the sums of rows past the last are not used.
    EvenRows at(int64_t k, int64_t span) {
        int64_t tap = k / product_.depth, within = k % product_.depth;
        if (is_even_) return {rows_[0] + 4 * product_.tap_offsets[tap] + within, rows_[1] - rows_[0]};
        for (int64_t done = 0; done < span && tap < product_.taps; ++tap, within = 0) {
            const int64_t rest = product_.depth - within, bytes = rest < span - done ? rest : span - done;
            for (int64_t r = 0; r < count_; ++r)
                copy(rows_[r] + 4 * product_.tap_offsets[tap] + within, bytes, copies_[r] + done);
            done += bytes;
        }
        return {copies_[0], kLongestSpan};
    }

  private:
    static ALWAYS_INLINE void copy(const char* from, int64_t bytes, char* to) {
        int64_t done = 0;
        for (; done + kRowBytes <= bytes; done += kRowBytes) {
            __builtin_memcpy(to + done, from + done, kRowBytes);
            asm("");  // Or the loop becomes a call of memcpy.
        }
        if (done < bytes) __builtin_memcpy(to + done, from + done, bytes - done);
    }

    const Product& product_;
    const char* rows_[kRegisterRows];
    int64_t count_;
    bool is_even_;
    alignas(64) char copies_[kRegisterRows][kLongestSpan];
};

template <class Layout>
struct RegisterTiles {
    static constexpr bool kOfBytes = Layout::record().weights == DType::Int8;

    template <int kMR, int kNV>
    static void sum(const Product& product, const Tile& tile) {
        constexpr int kHalves = kMR / kRegisterRows, kPanels = kNV / kVectors;
        Streams<kNV, kRegisterBytes / 2> streams(tile);
        streams.advance(Layout::kHeaderBytes);
        const auto add_span = [&](EvenRows upper, EvenRows lower,
                                  int64_t bytes) __attribute__((always_inline)) {
            for (int64_t k = 0; k < bytes; k += kRowBytes, streams.advance(kRegisterBytes)) {
                streams.fetch_ahead();
                for_registers<kHalves, kPanels>(REGISTER_BODY(h, p) {
                    const EvenRows& rows = h == 0 ? upper : lower;
                    if constexpr (p == 0) load_register<4 + h>(rows.start + k, rows.stride);
                    if constexpr (h == 0) load_register<6 + p>(streams.line(p * kVectors), kRowBytes);
                    multiply_registers<kOfBytes, 2 * h + p, 4 + h, 6 + p>();
                });
                streams.fetch_ahead();
            }
        };

        configure();
        for_registers<kHalves, kPanels>(REGISTER_BODY(h, p) { zero_register<2 * h + p>(); });
        const int64_t end = Layout::row_bytes(product.taps * product.depth);
        if (kOfBytes && product.tap_offsets) {
            WindowRows upper(product, tile, 0), lower(product, tile, 1);
            for (int64_t k = 0, span; k < end; k += span) {
                span = WindowRows::span_at(product, k, end);
                add_span(upper.at(k, span), kHalves > 1 ? lower.at(k, span) : EvenRows{}, span);
            }
        } else {
            const int64_t stride = 4 * product.row_stride;
            const char* rows = static_cast<const char*>(product.rows) + tile.first_row * stride;
            add_span({rows, stride}, {rows + (kHalves - 1) * kRegisterRows * stride, stride}, end);
        }
        for_registers<kHalves, kPanels>(REGISTER_BODY(h, p) {
            store_register<2 * h + p>(tile.sums + p * kSumsPerPanel + h * kRegisterRows * kPanelWidth,
                                      kRowBytes);
        });

        if constexpr (kOfBytes)
            for (int64_t r = 0; r < tile.rows; ++r)
                for_tile<kPanels>(TILE_BODY(p, v) {
                    float* place = tile.sums + p * kSumsPerPanel + r * kPanelWidth + v * kLanes;
                    const Bits total =
                        load<Bits>(place) +
                        Layout::start(zero_point_of(product, tile, r), tile.panel + p * tile.panel_stride, v);
                    store(__builtin_convertvector(Ints(total), Vec), place);
                });
    }

    static constexpr ProductKernel record() {
        ProductKernel kernel = Layout::record();
        kernel.reads_windows = kOfBytes;
        kernel.tiles[0] = tiles<RegisterTiles, 1, 16, 32>();
        kernel.tiles[1] = tiles<RegisterTiles, 2, 16, 32>();
        kernel.tiles[0].row_multiple = kernel.tiles[1].row_multiple = kRegisterRows;
        return kernel;
    }
};

constexpr ProductKernel kKernels[] = {
    RegisterTiles<BFloat16Layout<2, 32>>::record(),
    RegisterTiles<ByteLayout<uint8_t, 4, 64>>::record(),
};

}  // namespace

extern const ProductKernels PRODUCT_TABLE = kKernels;

}  // namespace narrowcast
