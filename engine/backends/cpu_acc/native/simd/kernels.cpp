// Compiled once for each instruction set, with KERNEL_TABLE naming the result.
#include "simd/depthwise.h"
#include "simd/multiply.h"
#include "simd/rows.h"
#include "simd/transposes.h"
#include "simd/winograd.h"

namespace narrowcast {

const Kernels KERNEL_TABLE = {
    .widen = widen,
    .narrow = narrow,
    .round = round_through,
    .unary = unary,
    .binary = binary,
    .pool = pool,
    .sum = sum,
    .layer_norm = layer_norm,
    .softmax = softmax,
    .peak = peak,
    .exponentials = exponentials,
    .quantize = quantize,
    .transpose_to_panel = transpose_to_panel,
    .transpose = transpose_elements,
    .multiply = multiply,
    .widen_to_panel = widen_to_panel,
    .multiply_depthwise = multiply_depthwise,
    .winograd_input = winograd_input,
    .multiply_winograd = multiply_winograd,
};

}  // namespace narrowcast
