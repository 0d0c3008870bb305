// Compiled once for each width of vector, with KERNEL_TABLE naming the result.
#include "simd/attention.h"
#include "simd/bytes.h"
#include "simd/decoding.h"
#include "simd/depthwise.h"
#include "simd/finish.h"
#include "simd/grids.h"
#include "simd/rows.h"
#include "simd/transposes.h"
#include "simd/winograd.h"

namespace narrowcast {

extern const ProductKernels PRODUCT_TABLE;

extern const Kernels KERNEL_TABLE = {
    .products = &PRODUCT_TABLE,
    .widen = widen,
    .narrow = narrow,
    .round = round_through,
    .unary = unary,
    .binary = binary,
    .pool = pool,
    .sum = sum,
    .layer_norm = layer_norm,
    .softmax = softmax,
    .rms_norm = rms_norm,
    .rotate = rotate,
    .attend_cached = attend_cached,
    .key_span = key_span,
    .attend = attend,
    .transpose_to_panel = transpose_to_panel,
    .transpose = transpose_elements,
    .finish = finish,
    .depthwise = depthwise,
    .winograd_input = winograd_input,
    .winograd_output = winograd_output,
    .to_bytes = to_bytes,
    .extent = extent,
    .finish_as_bytes = finish_as_bytes,
    .to_grid = to_grid,
    .add_on_grids = add_on_grids,
};

}  // namespace narrowcast
