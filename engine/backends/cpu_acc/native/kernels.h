// The vector loops, as a table that exists once for each width of vector. Products are in product_kernel.h.
//
// This header is compiled with each set's flags, so it must hold no function that the linker could share.
#pragma once

#include <cstdint>

namespace narrowcast {

enum class DType : uint8_t { Float32, Float16, BFloat16, Int64, Int32, Int8, UInt8, Bool };

enum class Unary : uint8_t {
    Identity,
    Abs,
    Clip,
    Erf,
    Exp,
    Gelu,
    GeluTanh,
    HardSigmoid,
    HardSwish,
    LeakyRelu,
    Neg,
    Reciprocal,
    Relu,
    Sigmoid,
    Sqrt,
    Tanh
};

enum class Binary : uint8_t { Add, Sub, Mul, Div, PRelu, Min, Max };

struct Activation {
    Unary kind = Unary::Identity;
    float alpha = 0, beta = 0;
    bool gates = false;  // In a product only: the function's result multiplies its argument, as in SiLU.
};

// Weights are packed in panels of this many columns, so that a product reads each as one stream.
constexpr int64_t kPanelWidth = 16;
// The most rows of sums that `finish` takes at once.
constexpr int64_t kMostFinishedRows = 48;

struct ByteCoding;
struct Extent;
// A model's own rounding: to `step` times a whole number from `lowest` to `lowest` + 255.
struct Grid {
    float step, lowest;
};

// A packed weight stands for itself times its block's scale, plus any offset. Without a table it stands for
// itself.
struct BlockScales {
    const float* table = nullptr;  // [panel, block, scale and perhaps offset, column]
    int64_t depth = 0;             // Of a block: whole words of weights, unless it is the only one.
    bool has_offsets = false;
};

struct ProductKernel;
struct ProductKernels;

// out = activation(rows x panels * scales + bias + residual), rounded to `dtype` after each stage.
struct Product {
    const ProductKernel* kernel = nullptr;
    // As the kernel prepared them. Row r starts at row_offsets[r], or else at r * row_stride, in 32-bit
    // words.
    const void* rows = nullptr;
    int64_t row_stride = 0;
    const int64_t* row_offsets = nullptr;
    // A row is `taps` runs of `depth` elements. A convolution has one run for each kernel position.
    // Only a kernel that `reads_windows` is given offsets or several taps.
    const int64_t* tap_offsets = nullptr;
    int64_t taps = 1;
    int64_t depth = 0;
    // One for each row of bytes, or else `zero_point` for all.
    const int32_t* zero_points = nullptr;
    int32_t zero_point = 0;
    const int32_t* block_lengths = nullptr;  // What `measure_blocks` found in `rows`.

    const void* panels = nullptr;
    int64_t panel_bytes = 0;
    int64_t columns = 0;
    BlockScales blocks;

    // Per-column arrays must be readable up to a whole panel.
    const float* row_scales = nullptr;
    const float* column_scales = nullptr;
    const float* bias = nullptr;
    const void* residual = nullptr;  // Laid out as `out`.
    // A model's own roundings around the residual's Add, as `add_on_grids` takes them. Only the stages
    // that end an int8 Conv read these.
    const Grid* sum_grids = nullptr;
    Activation activation;
    void* out = nullptr;
    DType dtype = DType::Float32;
    bool widens = false;  // Once rounded, the outputs are stored as float32.
    int64_t out_stride = 0;
    bool outgrows_cache = false;  // Only then does prefetching the outputs gain more than it costs.

    // Takes the place of Kernels::finish, for outputs of another kind. `context` is its own.
    bool (*finish)(const Product& product, int64_t first_row, int64_t rows, int64_t first_column,
                   float* sums) = nullptr;
    const void* context = nullptr;
};

// Rows of neighbouring floats, `stride` elements apart.
struct Rows {
    const void* data = nullptr;
    DType dtype = DType::Float32;
    int64_t stride = 0;
};

// A row of a mask is zero before `clear`, and the keys from `end` on weigh exactly nothing in it.
struct KeySpan {
    int64_t clear, end;
};

// The most queries that attention scores at once.
constexpr int64_t kQueryBlock = 48;

// out = softmax(query x key' * scale + mask) x value. A query or key has `depth` elements, and a value
// `width`.
struct Head {
    Rows query{}, key{}, value{}, mask{};
    const KeySpan* spans = nullptr;  // With a mask: one for each query, `span_stride` apart.
    int64_t span_stride = 0;
    int64_t queries = 0, keys = 0, depth = 0, width = 0;
    float scale = 1;
    bool zeroes_nan = false;  // A query whose weights would be NaN gets weights of zero.
    void* out = nullptr;
    DType dtype = DType::Float32;
    int64_t out_stride = 0;
};

// A cache is in pages of kPageTokens. In a page, one head is its keys and then its values:
//     | keys as [depth, token] | values as [token, depth up to a multiple of 16] |
// So the scores of a page's keys fill whole vectors, and nothing is summed across lanes.
constexpr int64_t kPageTokens = 64;
// Softmax is always taken over spans of this many pages, which are then merged in order. So threads can
// share one long text, and a query's bits are the same however its text was cut up or batched.
constexpr int64_t kSpanPages = 4, kSpanTokens = kSpanPages * kPageTokens;
constexpr int kMostCachedQueries = 6;

// Some queries against one span of one head's cache.
struct CachedSpan {
    const char* pages[kSpanPages] = {};  // The head's place in each page that a query sees.
    DType dtype = DType::Float32;
    int64_t depth = 0, width = 0;  // `width` is the depth with its padding.
    float scale = 1;
    int queries = 0;
    const float* query[kMostCachedQueries] = {};
    // Each sees the keys from `first` to before `end`, counted within the span.
    int64_t first[kMostCachedQueries] = {}, end[kMostCachedQueries] = {};
    bool is_cold = false;             // Whether its pages are worth prefetching.
    const char* following = nullptr;  // Then this is too, if given: the page that is likely to be read next.
};

// What one query has gathered: the largest score, the sum of the weights, and `width` weighted sums.
struct Gathered {
    float peak, total;
    float* mixed;
};

// One line of a depthwise convolution over float32 pixels: out = clamp(sums + bias).
struct DepthwiseLine {
    const float* const* lines = nullptr;  // For each of the kernel's rows. Null stands for padding.
    int64_t input_pixels = 0;             // In each of those. Beyond either end is padding.
    int64_t left = 0;                     // The first window's first pixel.
    int64_t height = 0, width = 0, stride = 1, dilation = 1;
    int64_t channels = 0;
    int64_t group = 1;               // Or 4 or 8: each channel then reads all of its group.
    const float* filters = nullptr;  // [height, group, width, channels]
    const float* bias = nullptr;
    float floor = -__builtin_inff(), ceiling = __builtin_inff();
    float* out = nullptr;
    int64_t pixels = 0;
};

// Windows that are `step` elements apart. Each is the pixels at the same offsets from its start.
struct Pooling {
    bool largest;  // Or else the sum over `divisor`.
    float divisor;
    DType dtype;
    const void* in;
    const int64_t* offsets;
    int64_t taps, channels, windows, step;
    void* out;
};

// A kernel that returns bool reports whether a finite value became infinite on narrowing.
struct Kernels {
    const ProductKernels* products;  // Those that need no more than these vectors do.
    void (*widen)(DType from, const void* in, float* out, int64_t count);
    bool (*narrow)(DType to, const float* in, void* out, int64_t count);
    bool (*round)(DType through, const float* in, float* out, int64_t count);
    void (*unary)(Activation function, const float* in, float* out, int64_t count);
    void (*binary)(Binary function, const float* left, const float* right, float* out, int64_t count);
    void (*pool)(const Pooling& pooling);
    float (*sum)(const float* in, int64_t count);
    void (*layer_norm)(const float* in, const float* scale, const float* bias, float epsilon, float* out,
                       int64_t count);
    void (*softmax)(const float* in, float* out, int64_t count);
    void (*rms_norm)(const float* in, const float* scale, float epsilon, float* out, int64_t count);
    // Turns each pair of values that are `half` apart. The two arrays may not be the same.
    void (*rotate)(const float* in, const float* cosines, const float* sines, float* out, int64_t half);
    // Fills in one Gathered for each query.
    void (*attend_cached)(const CachedSpan& span, Gathered* out);
    KeySpan (*key_span)(const float* mask, int64_t keys);
    // Computes one of `pieces` shares of the queries. ops/attention.h gives the size of the scratch.
    bool (*attend)(const Head& head, int64_t piece, int64_t pieces, float* scratch);
    // Writes `rows` (at most kPanelWidth) rows of `depth` elements as the columns of one float32 panel.
    void (*transpose_to_panel)(const float* in, int64_t stride, int64_t rows, int64_t depth, float* panel);
    // For elements of 2 or 4 bytes. Strides are in elements; `rows` and `columns` are those of `in`.
    void (*transpose)(int64_t size, const void* in, int64_t in_stride, void* out, int64_t out_stride,
                      int64_t rows, int64_t columns);
    // Turns rows of one panel's sums into the product's outputs. It may overwrite the sums.
    bool (*finish)(const Product& product, int64_t first_row, int64_t rows, int64_t first_column,
                   float* sums);
    void (*depthwise)(const DepthwiseLine& line);
    // Transforms a row of patches, each from `side` + 2 lines, into consecutive entries of each plane.
    void (*winograd_input)(int side, const float* const* lines, int64_t patches, int64_t channels, float* out,
                           int64_t plane);
    // A row of patches, from a panel's planes of sums to `side` lines of kMostFinishedRows pixels. False if
    // one may not be finite.
    bool (*winograd_output)(int side, const float* sums, int64_t plane, int64_t patches, float* out);
    // For int8 Conv; see byte_coding.h. This one reports whether every value fitted.
    bool (*to_bytes)(const float* in, const ByteCoding& coding, uint8_t* out, int64_t count);
    Extent (*extent)(const float* in, const float* multipliers, int64_t count);
    // For whole panels with column scales, and no function but Relu or Clip.
    decltype(finish) finish_as_bytes;
    // The whole steps of each value, times `factor`.
    void (*to_grid)(const float* in, Grid grid, float factor, float* out, int64_t count);
    // Rounds both terms, adds them, and rounds that or `floor`, whichever is larger. The second
    // term's step may be zero.
    void (*add_on_grids)(const float* left, const float* right, const Grid* grids, float floor, float* out,
                         int64_t count);
};

}  // namespace narrowcast
